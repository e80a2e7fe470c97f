"""`bench vision`: how fast the fleet remarks, beside the release."""
