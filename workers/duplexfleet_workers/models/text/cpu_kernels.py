"""Faster float32 linear layers on x86, with the same results to rounding.

PyTorch sends these to MKL, which lays the weights out again at every call. oneDNN takes them laid
out once. These are the operators that `torch.compile` would choose, without its compiler.
"""

import platform

import torch
from torch import Tensor, nn


class _PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, usual_rows: int) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), usual_rows)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self.weight, self.bias, "none", [], ""
        )
        return out


def pack_linears(module: nn.Module, usual_rows: int) -> nn.Module:
    """Return `module`, for inference only, with its linear layers packed wherever that works.

    `usual_rows` only guides the layout; any number of rows is right.
    """
    if platform.machine() != "x86_64" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return module
    if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
        return _PackedLinear(module, usual_rows)
    for name, child in module.named_children():
        setattr(module, name, pack_linears(child, usual_rows))
    return module
