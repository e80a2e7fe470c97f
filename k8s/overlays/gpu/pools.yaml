# Estimates, none of them measured: the host's memory holds the weights while they load.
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
---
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
---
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-video
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          resources:
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi}
