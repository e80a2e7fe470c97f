"""The protocol of vLLM-Omni's Mage-VL server. `docs/vision-protocol.md` is its reference."""
