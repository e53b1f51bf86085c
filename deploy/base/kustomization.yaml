# The router. An overlay gives it a models.yaml, and the Secret is made by hand: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, router.yaml, network.yaml]
images:
  - {name: strictserve-cpu, newTag: 0.3.0}
