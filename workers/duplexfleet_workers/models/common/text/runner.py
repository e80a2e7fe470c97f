"""A language model's passes over a preallocated cache, all in a fixed set of shapes."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from duplexfleet_workers.models.common.attention.cache import DecodeAttention
from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.buckets import (
    Capture,
    checked_graphs,
    covering,
    doubling_sizes,
    require_same_logits,
)
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.pool import KVPool, RowPacking, SlicePacking
from duplexfleet_workers.models.common.text.sampling import sample_batch
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork

EMBEDDED = -1  # In place of a token's id: the row's embedding is given.

_TAIL_TOKENS = 48  # Most of what callers say in one turn, with the chat template around it.
_MIN_SLICE_TOKENS = 64
_MIN_REACH = 256


class TokenRow(NamedTuple):
    """One token of a decode pass. The defaults take the likeliest token after it."""

    token: int
    slot: int
    length: int  # Of its sequence, with this token.
    temperature: float = 0.0
    draw: float = 0.0


class PassShape(NamedTuple):
    rows: int
    reach: int  # A bound on the rows' lengths.


class PassRunner:
    """Owns the buffers of a decode pass, and the graphs that compute between them.

    A decode pass is one copy to the device, one replay that also samples, and one copy back. It
    may include the last `tail_tokens` of a prompt. The rest of a prompt is read by `prefill`.
    """

    def __init__(
        self, network: TorchNetwork, pool: KVPool, attention: DecodeAttention, slice_tokens: int
    ) -> None:
        self.network, self.pool, self._attention = network, pool, attention
        # Plain attention copies each row's keys up to the reach, where the kernel reads only up to
        # the row's length. So the first needs short reaches and few rows, and the second does not.
        is_plain = attention is attend_plain
        self.tail_tokens = 1 if is_plain else _TAIL_TOKENS
        self._reaches = doubling_sizes(_MIN_REACH, pool.context_tokens)
        self._decode_reaches = self._reaches if is_plain else self._reaches[-1:]
        self._row_counts = doubling_sizes(1, pool.slots + self.tail_tokens - 1)
        self._slice_sizes = doubling_sizes(_MIN_SLICE_TOKENS, slice_tokens)
        rows, zeros = self._row_counts[-1], partial(torch.zeros, device=network.device)
        # float64 holds every field of a row exactly, so that one copy brings them all.
        self._input = zeros((rows, len(TokenRow._fields)), dtype=torch.float64)
        self._embeddings = zeros((rows, network.embedding.weight.shape[1]), dtype=network.dtype)
        self._tokens = zeros(pool.slots, dtype=torch.float32)
        self._logits = zeros((pool.slots, network.vocabulary_size), dtype=torch.float32)
        self._shapes = [
            PassShape(rows, reach)
            for rows in self._row_counts[::-1]
            for reach in self._decode_reaches[::-1]
        ]
        self._passes: Mapping[PassShape, Callable[[], None]] = {
            shape: partial(self._compute, shape) for shape in self._shapes
        }

    def capture(self, checks: SelfChecks, capture: Capture | None = None) -> None:
        """Use graphs from now on, if they pass their check. This overwrites the pool."""
        self._load([])
        self._passes = checked_graphs(
            checks,
            "text graphs",
            self._compute,
            self._shapes,
            self._compare,
            self.network.device,
            capture,
        )

    def prefill(self, slot: int, start: int, embeddings: Tensor) -> None:
        """Store the keys and values of a slice of a prompt. Nothing is read on the host."""
        filled = slice(start, start + len(embeddings))
        size = covering(self._slice_sizes, len(embeddings))
        reach = covering(self._reaches, filled.stop)
        packing = SlicePacking.build(self.pool, slot, filled, size, reach)
        self.network.hidden_states(pad(embeddings, (0, 0, 0, size - len(embeddings))), packing)

    def decode(
        self, rows: Sequence[TokenRow], embeddings: Tensor | None, wanted_logits: Sequence[int]
    ) -> tuple[list[int], Tensor]:
        """Return the token after each row, and on the CPU the logits of the rows that are wanted.

        Only the first rows, as many as the pool has slots, get a token. `embeddings` are those of
        the last rows, which are marked as `EMBEDDED`.
        """
        self._load(rows)
        if embeddings is not None:
            self._embeddings[len(rows) - len(embeddings) : len(rows)] = embeddings
        reach = covering(self._decode_reaches, max(row.length for row in rows))
        self._passes[PassShape(covering(self._row_counts, len(rows)), reach)]()
        tokens = self._tokens[: len(rows)]
        output = torch.cat([tokens, *(self._logits[index] for index in wanted_logits)]).cpu()
        logits = output[len(tokens) :].view(len(wanted_logits), self.network.vocabulary_size)
        return output[: len(tokens)].long().tolist(), logits

    def _load(self, rows: Sequence[TokenRow]) -> None:
        fields = np.zeros(self._input.shape)
        if rows:
            fields[: len(rows)] = rows
        # CUDA stages memory that is not pinned before the call returns, so `fields` may be freed.
        self._input.copy_(torch.from_numpy(fields), non_blocking=True)

    @torch.inference_mode()
    def _compute(self, shape: PassShape) -> None:
        """Fill the output buffers from the input buffers, with no value read on the host."""
        network, fields = self.network, self._input[: shape.rows]
        tokens, slots, lengths = fields[:, :3].T.long().contiguous()
        positions = (lengths - 1) % self.pool.context_tokens
        embeddings = torch.where(
            (tokens == EMBEDDED)[:, None],
            self._embeddings[: shape.rows],
            network.embedding(tokens.clamp(min=0)),
        )
        packing = RowPacking(self.pool, self._attention, slots, positions, lengths, shape.reach)
        logits = network.head(network.hidden_states(embeddings, packing)[: self.pool.slots])
        temperatures, draws = fields[: len(logits), 3:].T.float()
        self._logits[: len(logits)] = logits
        self._tokens[: len(logits)] = sample_batch(logits, temperatures, draws)

    @torch.inference_mode()
    def _compare(self, shape: PassShape, replay: Callable[[], None]) -> None:
        """Raise unless `replay` computes what `_compute` does, on input that it has not seen."""
        choices, slots = random.Random(str(shape)), self.pool.slots
        last = min(shape.reach, self.pool.context_tokens - 1)
        rows = [
            TokenRow(
                choices.randrange(self.network.vocabulary_size),
                index % slots,
                # Every other slot has short rows, in which each key counts for much.
                index // slots + 1 if index % slots % 2 == 0 else last - index // slots,
                temperature=index % 2,
                draw=choices.random(),
            )
            for index in range(min(shape.rows, slots * last))
        ]
        self._load(rows)
        self._logits.fill_(torch.nan)
        replay()
        count = min(len(rows), slots)
        logits, tokens = self._logits[:count].clone(), self._tokens[:count].long()
        self._compute(shape)
        require_same_logits(logits, self._logits[:count], self.network.dtype)
        temperatures, draws = self._input[:count, 3:].T.float()
        expected = sample_batch(logits.to(self.network.dtype), temperatures, draws)
        # Tokens are compared by their logits, because tokens that tie may come in either order.
        by_row = logits.cpu().numpy()
        if any(by_row[range(count), tokens.tolist()] != by_row[range(count), expected.tolist()]):
            raise ValueError("it samples other tokens than the plain path")
