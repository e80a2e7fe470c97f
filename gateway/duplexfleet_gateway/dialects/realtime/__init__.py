"""`/v1/realtime`: OpenAI's protocol, GA and beta, and vLLM's. `docs/voice.md` is the reference."""
