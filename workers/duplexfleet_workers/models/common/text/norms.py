"""Replacing transformers' RMS norms with torch's own.

On a GPU the first is eight kernels and the second is one. In a decode step of Qwen3, that is about
half of all the kernels.
"""

from typing import Any

import torch
from torch import nn

from duplexfleet_workers.models.common.self_checks import SelfChecks


def fuse_norms(body: nn.Module, checks: SelfChecks) -> None:
    """Replace all of the norms in `body`, or none if any would then compute something else."""
    norms: dict[str, Any] = {
        name: module
        for name, module in body.named_modules()
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    }
    fused = {name: _fused(norm) for name, norm in norms.items()}

    @torch.inference_mode()
    def compare() -> None:
        for name, norm in norms.items():
            example = torch.linspace(-2, 3, len(norm.weight))[None].to(norm.weight)
            tolerance = 8 * torch.finfo(example.dtype).eps
            torch.testing.assert_close(
                fused[name](example), norm(example), rtol=tolerance, atol=tolerance
            )

    if checks.passes("fused norms", compare):
        for name, norm in fused.items():
            body.set_submodule(name, norm)


def _fused(norm: Any) -> nn.RMSNorm:
    fused = nn.RMSNorm(len(norm.weight), norm.variance_epsilon, device="meta")
    fused.weight = norm.weight
    return fused
