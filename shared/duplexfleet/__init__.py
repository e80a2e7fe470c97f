"""What gateways, workers and clients share. Programs import `client`, `events` and `errors`."""
