"""The protocol of vLLM-Omni's Mage-VL server. `docs/protocol.md` is its reference."""
