"""The HTTP side of jobs."""
