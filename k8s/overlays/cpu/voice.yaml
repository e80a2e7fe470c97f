# Few slots, because a pool grows only as they fill, and two cores keep up with one caller.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-voice
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_SLOTS, value: "2"}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
