# A test pattern, for building clients: the real model needs a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-video
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_MODEL, value: preview}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 1Gi}
