apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../template]
nameSuffix: -lockstep
labels:
  - pairs: {duplexfleet/kind: lockstep}
    includeSelectors: true
transformers: [../wiring]
