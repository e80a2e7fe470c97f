"""Runs vLLM-Omni's own Mage-VL server on the given port, with the hooks of `hooks.py`."""

import sys
import types
from pathlib import Path

import uvicorn

from tests.support.hooks import obedient

# Its outer packages import all of vLLM, which this server does not use.
for name in ("vllm_omni", "vllm_omni.experimental"):
    sys.modules[name] = package = types.ModuleType(name)
    package.__path__ = [str(Path(sys.prefix, "oracles", *name.split(".")))]

from vllm_omni.experimental.fullduplex.mage_vl import MageVLDuplexAdapter  # noqa: E402
from vllm_omni.experimental.fullduplex.mage_vl.serving.server import create_app  # noqa: E402

uvicorn.run(create_app(lambda: MageVLDuplexAdapter(**vars(obedient))), port=int(sys.argv[1]))
