"""Decoding callers' pictures and clips, from memory and within limits. Every call here blocks."""
