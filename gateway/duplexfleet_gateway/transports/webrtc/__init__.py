"""The WebRTC transport. Enter it through `server.py`, which can be imported without the extra."""
