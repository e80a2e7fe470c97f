"""Video that is steered while it is generated."""
