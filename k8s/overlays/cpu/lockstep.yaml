# Noise, for building clients: the real model needs a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-lockstep
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_MODEL, value: random-tiny}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
