# An estimate, not a measurement. The host's memory holds the weights while they load.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-voice
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          resources:
            requests: {cpu: "8", memory: 24Gi}
            limits: {memory: 24Gi}
