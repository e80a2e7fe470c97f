"""The `echo` kind."""
