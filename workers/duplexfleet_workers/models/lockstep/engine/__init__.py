"""Moshi and PersonaPlex for many calls in one batch. It needs torch, numpy and safetensors."""
