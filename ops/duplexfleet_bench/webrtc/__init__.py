"""Calls over WebRTC: a caller, a path that loses packets, and what is measured with them."""
