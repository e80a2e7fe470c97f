"""The `duplexfleet` command."""
