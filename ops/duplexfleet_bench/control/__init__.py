"""What a fleet costs the primary that has a cluster's shared keys."""
