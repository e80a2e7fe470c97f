# An estimate, not a measurement. The host's memory holds the weights while they load.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-vision
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
