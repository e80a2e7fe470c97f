"""The gateway: it speaks clients' protocols and relays typed events to and from the workers."""
