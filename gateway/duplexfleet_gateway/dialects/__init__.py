"""Wire protocols. Each translates between frames and typed events, and holds no conversation."""
