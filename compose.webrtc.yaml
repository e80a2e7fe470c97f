# Adds WebRTC's media port to compose.yaml. docs/deploy.md says how to use both files.

services:
  gateway:
    environment:
      DUPLEXFLEET_WEBRTC_PORT: "8091"
      # A container knows only its own address, which no caller can reach.
      DUPLEXFLEET_WEBRTC_ADDRESS: ${DUPLEXFLEET_WEBRTC_ADDRESS:?put this machine's public IP address in .env}
    # On all of the host's addresses, since media is encrypted and cannot pass through the proxy.
    ports: ["8091:8091/udp", "8091:8091/tcp"]
