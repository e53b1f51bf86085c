apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: strictserve
resources: [../../base, vllm.yaml, network.yaml]
patches:
  - path: router.yaml
configMapGenerator:
  - {name: models, files: [models.yaml]}
