"""What `duplexfleet doctor` checks."""
