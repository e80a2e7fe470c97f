"""Helios and Helios Pyramid, run a chunk at a time from diffusers' parts."""
