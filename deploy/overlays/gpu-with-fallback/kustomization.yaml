apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: strictserve
resources: [../gpu]
components: [../../components/cpu-engine]
configMapGenerator:
  - {name: models, behavior: replace, files: [models.yaml]}
