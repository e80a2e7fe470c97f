"""OpenAI's Live protocol, for the `lockstep` kind."""
