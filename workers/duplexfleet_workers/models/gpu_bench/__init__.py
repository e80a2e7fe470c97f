"""`bench gpu`. It needs only torch, triton, numpy, safetensors and transformers."""

DEFAULT_BUDGET_S = 540.0  # The rest of ten minutes is for stopping.
