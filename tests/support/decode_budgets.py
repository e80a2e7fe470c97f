"""Counting on a CPU what would make a decode step slow on a GPU."""

from collections import Counter
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from duplexfleet_workers.models.common.attention.plain import attend_plain

_READS = {"tolist", "item", "numpy", "__int__", "__float__", "__bool__", "__index__", "nonzero"}


class StandInGraphs:
    """Stands in for CUDA's capture. A replay calls `run` again, so it uses the same buffers."""

    def __init__(self):
        self.replays = Counter()

    def __call__(self, run, shapes, device):
        return {shape: partial(self.replay, run, shape) for shape in shapes}

    def replay(self, run, shape):
        self.replays[shape] += 1
        run(shape)


def attend_like_the_kernel(query, cache, lengths, *, slots=None, scale=None, reach=None):
    """Callers take this for the kernel, and so give it whole prompts and no useful reach."""
    return attend_plain(query, cache, lengths, slots=slots, scale=scale)


class DeviceUse(TorchFunctionMode):
    """Takes every tensor to be on a device, except those that come from `cpu()`."""

    def __init__(self):
        super().__init__()
        self.host_reads = 0
        self.attention_shapes = set()
        self.largest_allocation_bytes = 0
        self._on_host = {}  # By address. They are kept, so that no address is used again.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs, outputs = _tensors_in((args, kwargs)), _tensors_in(result)
        name = getattr(function, "__name__", "")
        if inputs and all(_address(tensor) in self._on_host for tensor in inputs):
            self._on_host |= {_address(tensor): tensor for tensor in outputs}
        elif name == "cpu":
            self.host_reads += 1
            result = result.clone()
            self._on_host[_address(result)] = result
        elif name in _READS:
            self.host_reads += 1
        if function is scaled_dot_product_attention:
            self.attention_shapes.add(tuple((t.shape, t.stride()) for t in inputs[:2]))
        given = set(map(_address, inputs))
        sizes = [t.untyped_storage().nbytes() for t in outputs if _address(t) not in given]
        self.largest_allocation_bytes = max([self.largest_allocation_bytes, *sizes])
        return result


class OperationLog(TorchDispatchMode):
    """Notes the operations that compute or copy something, and where their tensors are."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.devices |= {t.device.type for t in _tensors_in((args, kwargs, result)) if t.dim()}
        if not operation.is_view or operation is torch.ops.aten.contiguous.default:
            self.names.append(str(operation))
        return result


def _tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
