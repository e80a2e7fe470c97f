# Slots are few, because a pool grows only when they fill, and these cores keep up with few callers.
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
          env:
            - {name: DUPLEXFLEET_SLOTS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
---
# Noise, for building clients: the real model needs a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-lockstep
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_MODEL, value: random-tiny}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
---
# A test pattern, likewise.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-video
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_MODEL, value: preview}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 1Gi}
