"""Running a fleet as child processes."""
