"""Runs any model's sessions. It owns queues, leases and ordering; models own tensors."""
