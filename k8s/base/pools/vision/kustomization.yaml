apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../template]
nameSuffix: -vision
labels:
  - pairs: {duplexfleet/kind: vision}
    includeSelectors: true
transformers: [../wiring]
