# A fleet without GPUs. Copy this folder, and set the images, the route and Prometheus.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: duplexfleet
resources: [../../base]
# For an Ingress in place of the Gateway API route:
# components: [../../components/ingress]
# For a Redis Cluster of yours, put ../../components/redis-cluster in that list.
# For WebRTC calls, put ../../components/webrtc in it.

images:
  - {name: duplexfleet-gateway, newName: registry.example.com/duplexfleet-gateway, newTag: 0.1.0}
  - {name: duplexfleet-worker, newName: registry.example.com/duplexfleet-worker-cpu, newTag: 0.1.0}

patches:
  - path: voice.yaml
  - path: vision.yaml
  - path: lockstep.yaml
  - path: video.yaml
  - target: {kind: ScaledObject, name: worker-(lockstep|video)}
    patch: |
      - {op: replace, path: /spec/minReplicaCount, value: 0}
  - target: {kind: HTTPRoute}
    patch: |
      - {op: replace, path: /spec/hostnames/0, value: duplexfleet.example.com}
      - op: replace
        path: /spec/parentRefs/0
        value: {namespace: gateway-system, name: public, sectionName: https}
  - target: {kind: Ingress} # Only with the ingress component.
    patch: |
      - {op: replace, path: /spec/rules/0/host, value: duplexfleet.example.com}
      - {op: replace, path: /spec/tls/0/hosts/0, value: duplexfleet.example.com}
  - target: {kind: PodMonitor}
    patch: |
      - {op: replace, path: /metadata/labels/release, value: kube-prometheus-stack}
  - target: {kind: ScaledObject}
    patch: |
      - op: replace
        path: /spec/triggers/0/metadata/serverAddress
        value: http://prometheus-operated.monitoring.svc:9090

# Each pool's scaling query is about this namespace, whatever it is called.
replacements:
  - source: {kind: Service, name: gateway, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 1}
