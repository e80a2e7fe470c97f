apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../template]
nameSuffix: -video
labels:
  - pairs: {duplexfleet/kind: video}
    includeSelectors: true
transformers: [../wiring]
