"""Kyutai's own Mimi, from the `moshi` package, for ours to be compared with."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOKS, MimiConfig


def moshi_loaders() -> Any:
    """The package is installed apart, because its pins conflict with ours."""
    os.environ["NO_TORCH_COMPILE"] = "1"
    if (oracles := str(Path(sys.prefix, "oracles"))) not in sys.path:
        sys.path.append(oracles)
    from moshi.models import loaders

    return loaders


def oracle_mimi(config: MimiConfig, weights: Mapping[str, Tensor]) -> Any:
    """The package's `MimiModel`, read by its own loader from a file of these weights."""
    loaders = moshi_loaders()
    published, width = loaders._mimi_config, config.width
    sizes = {
        "seanet": {"dimension": width, "n_filters": config.filters},
        "quantizer": {
            "dimension": config.code_width,
            "n_q": config.stored_codebooks,
            "input_dimension": width,
            "output_dimension": width,
        },
        "transformer": {
            "d_model": width,
            "num_heads": config.heads,
            "num_layers": config.layers,
            "context": config.context_steps,
            "dim_feedforward": config.hidden,
            "input_dimension": width,
            "output_dimensions": [width],
        },
    }
    resized = published | {part: published[part] | sizes[part] for part in sizes}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, loaders.MIMI_NAME)
        save_file(dict(weights), path)
        return loaders.get_mimi(path, resized, num_codebooks=CODEBOOKS).requires_grad_(False)
