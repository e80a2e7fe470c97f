# Few slots, because a pool grows only as they fill, and two cores keep up with three to five callers.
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
            - {name: DUPLEXFLEET_SLOTS, value: "6"}
            # With no CPU limit, the default would follow the node's cores, not the request.
            - {name: OMP_NUM_THREADS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
