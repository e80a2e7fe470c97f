# A Redis Cluster or Valkey Cluster of yours, in place of the base's one Redis. Set the URL and the
# namespace below. The Secret's redis-password is that of every node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      # Any node will do to find the others, so a Service in front of all of them is enough.
      - DUPLEXFLEET_REDIS_URL=redis+cluster://redis-cluster.redis.svc:6379

patches:
  # Each process connects to the primaries at the addresses that they announce, so it must reach
  # every node. For nodes outside Kubernetes, put an ipBlock here.
  - target: {kind: NetworkPolicy, name: redis-clients}
    patch: |
      - op: replace
        path: /spec/egress/0
        value:
          to:
            - namespaceSelector:
                matchLabels:
                  kubernetes.io/metadata.name: redis
          ports: [{port: 6379}]
  # The base stops at what one Redis can keep busy. This allows as many for each of three primaries.
  - target: {kind: HorizontalPodAutoscaler, name: gateway}
    patch: |
      - {op: replace, path: /spec/maxReplicas, value: 18}
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: redis}
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: redis}
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: redis}
  - patch: |
      $patch: delete
      apiVersion: networking.k8s.io/v1
      kind: NetworkPolicy
      metadata: {name: redis}
