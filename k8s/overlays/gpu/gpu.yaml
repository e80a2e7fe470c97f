apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: duplexfleet
          env:
            # With `auto`, a worker whose driver is too old or broken would serve the CPU's model instead.
            - {name: DUPLEXFLEET_DEVICE, value: cuda}
          resources:
            limits: {nvidia.com/gpu: 1}
      volumes:
        - name: models
          emptyDir: null
          persistentVolumeClaim: {claimName: models}
