apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../template]
nameSuffix: -voice
labels:
  - pairs: {duplexfleet/kind: voice}
    includeSelectors: true
transformers: [../wiring]
