"""Decoding of many sequences in one continuous batch."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from duplexfleet_workers.models.text.attention import IMPLEMENTATION, Packing, RowCache
from duplexfleet_workers.models.text.cpu_kernels import pack_linears

# Token ids, or embeddings of shape [token, width] from some other encoder.
PromptPart = Sequence[int] | Tensor
Outcome = tuple[Sequence[int], bool] | Exception
Chooser = Callable[[Tensor], int | None]  # From logits to the next token, or to `None` to stop.


@dataclass(eq=False)
class Memory:
    """What is left of a caller's last job, so that the next reads only what is new in it."""

    tokens: Sequence[int] = ()
    keys_and_values: Tensor | None = None
    reused_tokens: int = 0  # By the latest job.

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many tokens need not be read again. The last always is: it gives the first logits."""
        pairs = list(zip(self.tokens, prompt[:-1], strict=False))
        return next((at for at, (old, new) in enumerate(pairs) if old != new), len(pairs))


@dataclass(frozen=True, eq=False)
class Generation:
    prompt: Sequence[PromptPart]
    max_new_tokens: int
    memory: Memory | None = None  # Only for a prompt of token ids.
    choose: Chooser | None = None  # Without one, the likeliest token is taken.

    @property
    def prompt_ids(self) -> list[int]:
        return [int(token) for part in self.prompt for token in part]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(part) for part in self.prompt)

    @property
    def max_tokens(self) -> int:
        return self.prompt_tokens + self.max_new_tokens


@dataclass(eq=False)
class _Row:
    job: Generation
    unread_prompt: Tensor
    length: int = 0  # Positions of the cache that are filled.
    tokens: list[int] = field(default_factory=list)

    @property
    def needed_positions(self) -> int:
        """Room for the longest answer would mostly be wasted, and copied at every join."""
        return self.length + len(self.unread_prompt) + 1


class Decoder:
    """Owns the language model `body`, whose attention and linear layers it replaces.

    Each step reads one slice of the shortest unread prompt, beside the other rows' next tokens. So
    a long prompt stops neither the answers in progress nor the short questions that come after it.
    """

    def __init__(
        self, body: Any, head: torch.nn.Module, stop_tokens: Collection[int], slice_tokens: int
    ) -> None:
        config = body.config
        if getattr(config, "sliding_window", None):
            raise ValueError("language models with sliding-window attention are not supported")
        config._attn_implementation = IMPLEMENTATION
        self.context_tokens: int = config.max_position_embeddings
        self._body = pack_linears(body, usual_rows=16)
        self._head = pack_linears(head, usual_rows=4)
        self._embedding = body.get_input_embeddings()
        self._stop_tokens = frozenset(stop_tokens)
        self._slice_tokens = slice_tokens
        channels = (
            getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        )
        self._cache = RowCache(
            config.num_hidden_layers, config.num_key_value_heads, channels, self._embedding.weight
        )
        self._rows: list[_Row] = []  # In the cache's order.

    @torch.inference_mode()
    def step(self, jobs: Sequence[Generation]) -> list[Outcome]:
        """Advance `jobs`, and forget any that is no longer among them.

        For each job, return its new tokens (none or one) and whether it is finished.
        """
        self._keep_only(jobs)
        outcomes = self._grow_cache()
        unread = {row.job: len(row.unread_prompt) for row in self._rows}
        unread |= {job: job.prompt_tokens - _remembered(job) for job in jobs if job not in unread}
        done_reading = {row.job for row in self._rows if row.tokens} | outcomes.keys()
        reading = min(
            (j for j in jobs if j not in done_reading), key=unread.__getitem__, default=None
        )
        try:
            logits = self._forward(self._row_for(reading) if reading else None)
        except Exception as error:
            # A prompt brings the risk of bad input or too little memory, so it goes first. The
            # other rows have not moved, and take this step again.
            outcomes |= dict.fromkeys([reading] if reading else jobs, error)
            logits = None
        if logits is not None:
            for at, likeliest in enumerate(logits.argmax(-1).tolist()):
                outcomes[self._rows[at].job] = self._advance(self._rows[at], logits[at], likeliest)
        results = [outcomes.get(job, ([], False)) for job in jobs]
        self._keep_only([job for job, r in zip(jobs, results, strict=True) if _goes_on(r)])
        return results

    def embed(self, prompt: Sequence[PromptPart]) -> Tensor:
        device = self._embedding.weight.device
        return torch.cat(
            [
                part
                if isinstance(part, Tensor)
                else self._embedding(torch.tensor(part, dtype=torch.long, device=device))
                for part in prompt
            ]
        )

    def _grow_cache(self) -> dict[Generation, Outcome]:
        """Return the failures of the rows for which there is no more memory."""
        full = [row.job for row in self._rows if row.needed_positions > self._cache.positions]
        try:
            if full:
                self._fit_cache(self._rows)
        except RuntimeError as error:
            self._keep_only([row.job for row in self._rows if row.job not in full])
            return dict.fromkeys(full, error)
        return {}

    def _advance(self, row: _Row, logits: Tensor, likeliest: int) -> Outcome:
        try:
            token = row.job.choose(logits) if row.job.choose else likeliest
        except Exception as error:
            return error
        if token is None or token in self._stop_tokens:
            return [], True
        row.tokens.append(token)
        return [token], len(row.tokens) >= row.job.max_new_tokens

    def _row_for(self, job: Generation) -> _Row:
        if row := next((row for row in self._rows if row.job is job), None):
            return row
        if not job.prompt_tokens or job.max_tokens > self.context_tokens:
            raise ValueError(f"{job.max_tokens} tokens do not fit {self.context_tokens}")
        known = _remembered(job)
        row = _Row(job, self.embed([job.prompt_ids[known:]] if known else job.prompt), known)
        self._make_room(row, job.memory.keys_and_values if job.memory else None)
        if memory := job.memory:
            memory.tokens, memory.keys_and_values, memory.reused_tokens = (), None, known
        self._rows.append(row)
        return row

    def _make_room(self, row: _Row, remembered: Tensor | None) -> None:
        if remembered is None:
            self._fit_cache([*self._rows, row])
        elif self._rows or remembered.shape[-2] < row.needed_positions:
            self._fit_cache([*self._rows, row])
            self._cache.write(len(self._rows), remembered, row.length)
        else:  # Late in a call, a copy would take as long as four steps.
            self._cache.adopt(remembered)

    def _forward(self, joining: _Row | None) -> Tensor | None:
        """Return the next logits of each of the first rows: of all that are past their prompts."""
        if not self._rows:
            return None
        # Attention reads the cache's first rows without a copy, so those in this step go there.
        count = 0
        for index, row in enumerate(self._rows):
            if row.tokens:
                self._swap(index, count)
                count += 1
        if joining:
            self._swap(self._rows.index(joining), count)
        decoding = self._rows[:count]
        parts: list[PromptPart] = [[row.tokens[-1] for row in decoding]]
        joining_at = range(0)
        if joining:
            parts.append(joining.unread_prompt[: self._slice_tokens])
            joining_at = range(joining.length, joining.length + len(parts[-1]))
        packing = Packing.build(self._cache, [row.length for row in decoding], joining_at)
        hidden = self._body(
            inputs_embeds=self.embed(parts)[None],
            position_ids=packing.positions[None],
            use_cache=False,
            packing=packing,
        ).last_hidden_state[0]
        wanted = list(range(len(decoding)))
        if joining and len(joining_at) == len(joining.unread_prompt):
            wanted.append(len(hidden) - 1)
        logits: Tensor | None = self._head(hidden[wanted]) if wanted else None
        for row in decoding:
            row.length += 1
        if joining:
            joining.length = joining_at.stop
            joining.unread_prompt = joining.unread_prompt[len(joining_at) :].clone()
        return logits

    def _swap(self, index: int, other: int) -> None:
        if index != other:
            self._cache.swap(index, other)
            self._rows[index], self._rows[other] = self._rows[other], self._rows[index]

    def _keep_only(self, jobs: Collection[Generation]) -> None:
        leaving = [index for index, row in enumerate(self._rows) if row.job not in jobs]
        for index in reversed(leaving):
            self._remember(index)
            self._cache.remove(index, len(self._rows) - 1)
            self._rows[index] = self._rows[-1]
            self._rows.pop()
        if leaving:
            with contextlib.suppress(torch.OutOfMemoryError):  # Shrinking needs room for a copy.
                self._fit_cache(self._rows)

    def _remember(self, index: int) -> None:
        row = self._rows[index]
        if memory := row.job.memory:
            with contextlib.suppress(torch.OutOfMemoryError):  # Then it is all read again.
                memory.keys_and_values = self._cache.take(index, row.length)
                memory.tokens = [*row.job.prompt_ids, *row.tokens][: row.length]

    def _fit_cache(self, rows: Sequence[_Row]) -> None:
        self._cache.fit(len(rows), max((row.needed_positions for row in rows), default=0))


def _remembered(job: Generation) -> int:
    return job.memory.shared_with(job.prompt_ids) if job.memory else 0


def _goes_on(outcome: Outcome) -> bool:
    return not isinstance(outcome, Exception) and not outcome[1]
