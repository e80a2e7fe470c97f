# All workers share it, so that a pool that wakes up reads its weights and does not download them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  storageClassName: shared-files # Any class that many nodes can mount at once.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 250Gi}
