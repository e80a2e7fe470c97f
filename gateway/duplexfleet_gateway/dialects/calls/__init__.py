"""The dialects of calls whose audio the gateway plays: WebRTC and phones."""
