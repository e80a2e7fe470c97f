# Few slots, because a pool grows only as they fill, and a new scene takes two cores 1 s.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-vision
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_SLOTS, value: "4"}
            # Each may take 1 GiB. The default would follow the node's cores, not the memory limit.
            - {name: DUPLEXFLEET_DECODERS, value: "3"}
            # With no CPU limit, the default would follow the node's cores, not the request.
            - {name: OMP_NUM_THREADS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
