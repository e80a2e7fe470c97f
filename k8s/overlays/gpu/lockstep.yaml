# An estimate, not a measurement. The host's memory holds the weights while they load.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-lockstep
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          resources:
            requests: {cpu: "4", memory: 40Gi}
            limits: {memory: 40Gi}
