"""Spoken conversations. `docs/voice.md` is the guide."""
