"""Writing an ONNX graph whose weights come from torch's modules."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper
from torch import Tensor

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators, which are not in the standard.

_OPSETS = {"": 21, RUNTIME_DOMAIN: 1}
_IR_VERSION = 10
_INLINE_BYTES = 1024  # ONNX Runtime needs shapes and axes in the graph's own file.
_ALIGNMENT_BYTES = 4096  # Weights that begin at a page can be mapped and need not be read.


class GraphWriter:
    """Collects a graph's nodes, and writes each weight to disk as it is added.

    Values are known by their names, which the methods return. Get one from `writing_graph`.
    """

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._graph = onnx.GraphProto(name="graph")
        self._names = (f"value{number}" for number in itertools.count())

    def input(self, name: str, dtype: type[np.generic], shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _type_of(dtype), shape))
        return name

    def output(self, name: str) -> str:
        """Declare a float32 result. Give the name to the node that makes it, among `outputs`."""
        self._graph.output.append(helper.make_tensor_value_info(name, _type_of(np.float32), None))
        return name

    def constant(self, value: Tensor | NDArray[Any]) -> str:
        array = _as_array(value)
        name = next(self._names)
        if array.nbytes <= _INLINE_BYTES:
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            return name
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT_BYTES))
        tensor = self._graph.initializer.add(
            name=name,
            data_type=_type_of(array.dtype),
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=Path(self._weights.name).name)
        tensor.external_data.add(key="offset", value=str(self._weights.tell()))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._weights.write(np.ascontiguousarray(array).data)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def names(self, count: int) -> list[str]:
        """Unused names, for the `outputs` of a node that has several."""
        return list(itertools.islice(self._names, count))

    def node(
        self, operator: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Add a node, and return its first output. An empty name leaves out an optional value."""
        outputs = outputs or self.names(1)
        self._graph.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def layer_norm(self, rows: str, norm: Any) -> str:
        """`norm` is torch's `LayerNorm`."""
        weights = self.constant(norm.weight), self.constant(norm.bias)
        return self.node("LayerNormalization", rows, *weights, epsilon=norm.eps)

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        return helper.make_model(self._graph, ir_version=_IR_VERSION, opset_imports=opsets)


@contextmanager
def writing_graph(file: Path) -> Iterator[GraphWriter]:
    """Write a graph to `file` at the end of the block, and its weights beside that."""
    with file.with_suffix(".weights").open("wb") as weights:
        yield (writer := GraphWriter(weights))
    file.write_bytes(writer.model().SerializeToString())


def _as_array(value: Tensor | NDArray[Any]) -> NDArray[Any]:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).detach().numpy()


def _type_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
