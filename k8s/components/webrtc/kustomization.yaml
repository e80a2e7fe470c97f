# WebRTC's media. Only the gateway that has answered a call holds its keys, so media cannot follow
# the load balancer. Each gateway takes a port of its node instead, and announces that node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [network.yaml]

patches:
  - path: gateway.yaml
  # Of the Pod Security Standards, only this one allows a host port. The pods stay as confined as
  # they were, and the API server still reports whatever the restricted standard would refuse.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: duplexfleet
        labels:
          pod-security.kubernetes.io/enforce: privileged
          pod-security.kubernetes.io/warn: restricted
          pod-security.kubernetes.io/audit: restricted
