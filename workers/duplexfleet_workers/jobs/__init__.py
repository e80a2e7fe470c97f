"""The job runner. It loads no model: it plays a caller to the fleet's workers."""
