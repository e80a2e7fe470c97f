# An estimate, not a measurement. The host's memory holds the weights while they load,
# except Qwen3-Omni's, which go straight to the GPU.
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
