"""`bench gpu`. It needs only torch, triton, numpy, safetensors and transformers."""
