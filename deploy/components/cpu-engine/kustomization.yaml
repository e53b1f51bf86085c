# Gives each router pod the cores, memory and disk to run the CPU engine.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: router.yaml
