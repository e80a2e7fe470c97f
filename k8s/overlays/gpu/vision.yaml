# An estimate, not a measurement. The host's memory holds the weights while they load.
# For Mage-VL, give the container the worker-mage image, and set DUPLEXFLEET_MODEL and
# DUPLEXFLEET_TRUST_REMOTE_CODE.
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
            # Each may take 1 GiB. The default would follow the node's cores, not the memory limit.
            - {name: DUPLEXFLEET_DECODERS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
