apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  template:
    spec:
      containers:
        - name: duplexfleet
          env:
            - {name: DUPLEXFLEET_WEBRTC_PORT, value: "8091"}
            - name: DUPLEXFLEET_WEBRTC_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          # A draining pod keeps a host port until it exits, whereas a Service would drop it at once.
          ports:
            - {name: media-udp, containerPort: 8091, hostPort: 8091, protocol: UDP}
            - {name: media-tcp, containerPort: 8091, hostPort: 8091, protocol: TCP}
