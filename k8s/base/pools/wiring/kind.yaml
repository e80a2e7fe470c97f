# Copies a pool's kind and name to the places that kustomize does not know of.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: kind
replacements:
  - source: {kind: Deployment, fieldPath: metadata.labels.duplexfleet/kind}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.spec.containers.0.args.1]
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 3}
  - source: {kind: Deployment, fieldPath: metadata.name}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.scaleTargetRef.name]
