"""A language model on ONNX Runtime, with 8-bit weights: the default on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from duplexfleet_workers.models.common.onnx.cache import open_converted
from duplexfleet_workers.models.common.onnx.linear import blockwise_linears, rowwise_linears
from duplexfleet_workers.models.common.text import onnx_graph
from duplexfleet_workers.models.common.text.kv_cache import BatchKVCache
from duplexfleet_workers.models.common.text.network import TextNetwork

_FLOAT32 = np.dtype(np.float32)


class OnnxNetwork(TextNetwork):
    """It converts `body` and `head`, which are from the folder `checkpoint`, unless that is cached.

    Of them it keeps only the embeddings. A whole step is one call that holds no GIL, and that reads
    and writes the decoder's cache in place.
    """

    def __init__(self, body: Any, head: Any, checkpoint: str) -> None:
        super().__init__(body, torch.float32)
        # With AVX2 alone, the blockwise layers read a prompt more slowly than float32 does.
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        linears = rowwise_linears if is_avx2 else blockwise_linears
        self._session = open_converted(
            checkpoint,
            f"text-{'rowwise' if is_avx2 else 'blockwise'}-v{onnx_graph.VERSION}",
            lambda graph: onnx_graph.write_graph(graph, body, head, linears),
        )
        self._binding = self._session.io_binding()
        self._bound_rows: object = None

    def forward(
        self,
        cache: BatchKVCache,
        embeddings: Tensor,
        decode_positions: list[int],
        prefill_positions: range,
        ends_prompt: bool,
    ) -> Tensor | None:
        # Every row of a call has as many tokens as the others, so the prompt takes a second call.
        count, logits = len(decode_positions), []
        if count:
            rows = cache.store[:, :, :count]
            logits.append(self._run(rows, embeddings[:count, None], decode_positions))
        if prefill_positions:
            row = cache.store[:, :, count : count + 1]
            last = self._run(row, embeddings[None, count:], [prefill_positions[-1]])
            logits += [last] if ends_prompt else []
        return torch.cat(logits) if logits else None

    def _run(self, rows: Tensor, embeddings: Tensor, last_positions: list[int]) -> Tensor:
        self._bind_cache(rows)
        # The binding only points at these arrays, so they are kept until the call has ended.
        inputs = {
            onnx_graph.EMBEDDINGS: np.ascontiguousarray(embeddings.numpy()),
            onnx_graph.LAST_POSITIONS: np.array(last_positions, np.int32),
            onnx_graph.REACH: np.array([max(last_positions) + 1], np.int32),
        }
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        logits = torch.empty(len(last_positions), self.vocabulary_size)
        self._binding.bind_output(onnx_graph.LOGITS, *_memory_of(logits))
        self._session.run_with_iobinding(self._binding)
        return logits

    def _bind_cache(self, rows: Tensor) -> None:
        """Point the graph at these rows of the cache. Most steps have those of the step before."""
        if (layout := (rows.data_ptr(), rows.shape, rows.stride())) == self._bound_rows:
            return
        self._bound_rows = None
        for layer, keys_and_values in enumerate(rows):
            for names, part in zip(onnx_graph.cache_names(layer), keys_and_values, strict=True):
                self._binding.bind_input(names[0], *_memory_of(part))
                self._binding.bind_output(names[1], *_memory_of(part))
        self._bound_rows = layout


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    assert tensor.is_contiguous()
    return "cpu", 0, _FLOAT32, tensor.shape, tensor.data_ptr()
