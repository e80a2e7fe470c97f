"""Qwen3-Omni's code predictor, whose passes for one frame are a single CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from duplexfleet_workers.models.common.buckets import Capture, checked_graphs, require_same_logits
from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.voice.omni.sampling import draw_noise, sample

_ROWS = 1  # Replies are not batched, so this is the only shape.
# Each pass is either the first, which is causal, or of one position that sees all before it.
_NO_MASKS = {"full_attention": None}


class CodePredictor:
    """Adds the other codebooks to a frame's first, with one pass of a small model for each.

    Every frame has the same shapes, and no value is read on the host. It owns the buffers that its
    graph reads and writes. They carry nothing from one frame to the next, so all replies can share
    them on the model's thread. It runs without a graph unless `capture` succeeds.
    """

    def __init__(self, talker: Any) -> None:
        predictor = talker.code_predictor
        self._body, self._heads = predictor.model, predictor.lm_head
        self._tables = predictor.get_input_embeddings()
        # The defaults of `generate`, which the published generation_config.json repeats.
        self._processors = [TopKLogitsWarper(50), TopPLogitsWarper(0.8)]
        weight = self._heads[0].weight
        codebooks, (entries, width) = len(self._heads), weight.shape
        self._positions = torch.arange(codebooks + 1, device=weight.device)[None]
        # The talker's state, and then the embedding of each of the frame's codes.
        self._rows = weight.new_zeros(codebooks + 2, width)
        self._noise = weight.new_ones(codebooks, entries, dtype=torch.float32)
        self._logits = weight.new_zeros(codebooks, entries)
        self._codes = weight.new_zeros(codebooks, dtype=torch.long)
        self._run_frame: Callable[[], None] = lambda: self._compute(_ROWS)

    @without_cudnn_attention()
    def capture(self, checks: SelfChecks, capture: Capture | None = None) -> None:
        name, device = "code predictor graph", self._rows.device
        graphs = checked_graphs(checks, name, self._compute, [_ROWS], self._check, device, capture)
        self._run_frame = graphs[_ROWS]

    @torch.inference_mode()
    def predict(
        self, state: Tensor, first_embedding: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the other codes, and the sum of the embeddings of all, both on the device."""
        self._set_inputs(torch.cat([state, first_embedding]), generator)
        self._run_frame()
        return self._codes.clone(), self._rows[1:].sum(dim=0, keepdim=True)

    def _set_inputs(self, rows: Tensor, generator: torch.Generator) -> None:
        codebooks, entries = self._noise.shape
        self._rows[:2] = rows
        self._noise.copy_(draw_noise(codebooks, entries, generator))

    @torch.inference_mode()
    def _compute(self, _: int) -> None:
        cache = DynamicCache(config=self._body.config)
        for index, (head, table) in enumerate(zip(self._heads, self._tables, strict=True)):
            unread = slice(index + 1 if index else 0, index + 2)
            output = self._body(
                inputs_embeds=self._rows[None, unread],
                position_ids=self._positions[:, unread],
                attention_mask=_NO_MASKS,
                cache=cache,
                use_cache=True,
            )
            logits = head(output.last_hidden_state[:, -1])
            code = sample(logits, self._processors, self._noise[index])
            self._logits[index], self._codes[index] = logits[0], code[0]
            self._rows[index + 2] = table(code.clamp(min=0))[0]

    @torch.inference_mode()
    def _check(self, _: int, replay: Callable[[], None]) -> None:
        """Compare a frame with one plain pass over its own codes, so that a tie cannot matter."""
        generator = torch.Generator().manual_seed(0)
        given = torch.randn(2, self._rows.shape[1], generator=generator).to(self._rows)
        self._set_inputs(given, generator)
        replay()
        codes = self._codes.clamp(min=0).split(1)
        rows = torch.cat([given, *(t(code) for t, code in zip(self._tables, codes, strict=True))])
        states = self._body(inputs_embeds=rows[None, :-1], use_cache=False).last_hidden_state[0, 1:]
        expected = [head(state) for head, state in zip(self._heads, states, strict=True)]
        require_same_logits(self._logits, torch.stack(expected), rows.dtype)
        pairs = zip(self._logits.split(1), self._noise, strict=True)
        sampled = torch.cat([sample(logits, self._processors, noise) for logits, noise in pairs])
        if not (self._codes.equal(sampled) and self._rows.equal(rows)):
            raise ValueError("its codes are not those that its logits and its noise give")
