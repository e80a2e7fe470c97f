"""Reaching a call from any gateway: its sidebands' frames, and its hang-up."""
