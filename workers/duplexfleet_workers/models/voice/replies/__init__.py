"""The models that answer: a language model with a voice, or one that does both."""
