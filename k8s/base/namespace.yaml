apiVersion: v1
kind: Namespace
metadata:
  name: duplexfleet
  labels:
    pod-security.kubernetes.io/enforce: restricted
