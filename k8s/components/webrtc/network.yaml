# From anywhere, since callers send their media directly. A gateway only ever replies to it, so it
# needs no egress.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: media
  labels:
    app.kubernetes.io/name: duplexfleet
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: gateway
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8091, protocol: UDP}, {port: 8091, protocol: TCP}]
