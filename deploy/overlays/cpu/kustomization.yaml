apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: strictserve
resources: [../../base]
components: [../../components/cpu-engine]
configMapGenerator:
  - {name: models, files: [models.yaml]}
