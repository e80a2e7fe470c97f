"""vLLM-Omni's own client of `/v1/realtime?duplex=1`, imported from its wheel."""

import importlib
import sys
import types
from pathlib import Path


def _client_module(name):
    # The outer package imports all of vLLM, which the client does not use.
    package = sys.modules.setdefault("vllm_omni", types.ModuleType("vllm_omni"))
    package.__path__ = [str(Path(sys.prefix, "oracles", "vllm_omni"))]
    return importlib.import_module(f"vllm_omni.clients.{name}")


duplex = _client_module("duplex")
personaplex_config = _client_module("personaplex").create_duplex_session_config
