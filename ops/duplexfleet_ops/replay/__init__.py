"""Running a recording again, and comparing the two runs."""
