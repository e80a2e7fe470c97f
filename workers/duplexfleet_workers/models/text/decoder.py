"""Greedy decoding of many sequences in one continuous batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from duplexfleet_workers.models.text.attention import IMPLEMENTATION, Packing, RowCache

# Token ids, or embeddings of shape [token, width] from some other encoder.
PromptPart = Sequence[int] | Tensor
Outcome = tuple[Sequence[int], bool] | Exception


@dataclass(frozen=True, eq=False)
class Generation:
    prompt: Sequence[PromptPart]
    max_new_tokens: int

    @property
    def prompt_tokens(self) -> int:
        return sum(len(part) for part in self.prompt)


@dataclass(eq=False)
class _Row:
    job: Generation
    unread_prompt: Tensor
    length: int = 0  # Positions of the cache that are filled.
    tokens: list[int] = field(default_factory=list)


class Decoder:
    """Owns the language model `body`, whose attention it replaces.

    A prompt is read in slices, one in each step and beside the other rows' next tokens, so a long
    prompt slows the answers in progress a little instead of stopping them.
    """

    def __init__(
        self, body: Any, head: torch.nn.Module, stop_tokens: Collection[int], slice_tokens: int
    ) -> None:
        config = body.config
        if getattr(config, "sliding_window", None):
            raise ValueError("language models with sliding-window attention are not supported")
        config._attn_implementation = IMPLEMENTATION
        self.context_tokens: int = config.max_position_embeddings
        self._body = body
        self._head = head
        self._embedding = body.get_input_embeddings()
        self._stop_tokens = frozenset(stop_tokens)
        self._slice_tokens = slice_tokens
        channels = (
            getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        )
        self._cache = RowCache(
            config.num_hidden_layers, config.num_key_value_heads, channels, self._embedding.weight
        )
        self._rows: list[_Row] = []  # In the cache's order. Only the last can still be joining.

    @torch.inference_mode()
    def step(self, jobs: Sequence[Generation]) -> list[Outcome]:
        """Advance `jobs`, and forget any that is no longer among them.

        For each job, return its new tokens (none or one) and whether it is finished.
        """
        self._keep_only(jobs)
        outcomes: dict[Generation, Outcome] = {}
        started = {row.job for row in self._rows}
        joining = self._joining()
        newcomer = joining.job if joining else next((j for j in jobs if j not in started), None)
        try:
            if newcomer is not None and joining is None:
                self._join(newcomer)
            tokens = self._forward()
        except Exception as error:
            # A prompt brings the risk of bad input or too little memory, so it goes first. The
            # other rows have not moved, and take this step again.
            failed = [newcomer] if newcomer is not None else jobs
            outcomes = dict.fromkeys(failed, error)
            tokens = []
        for row, token in zip(self._rows, tokens, strict=False):
            row.tokens.append(token)
            is_full = len(row.tokens) >= row.job.max_new_tokens
            outcomes[row.job] = ([], True) if token in self._stop_tokens else ([token], is_full)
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

    def _joining(self) -> _Row | None:
        return self._rows[-1] if self._rows and not self._rows[-1].tokens else None

    def _join(self, job: Generation) -> None:
        positions = job.prompt_tokens + job.max_new_tokens
        if not job.prompt_tokens or positions > self.context_tokens:
            raise ValueError(f"{positions} tokens do not fit a context of {self.context_tokens}")
        self._cache.reserve(len(self._rows) + 1, positions)
        self._rows.append(_Row(job, self.embed(job.prompt)))

    def _forward(self) -> list[int]:
        """Return the next token of each row, bar one that is still in its prompt."""
        if not self._rows:
            return []
        joining = self._joining()
        decoding = self._rows[:-1] if joining else self._rows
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
        tokens: list[int] = self._head(hidden[wanted]).argmax(-1).tolist()
        for row in decoding:
            row.length += 1
        if joining:
            joining.length = joining_at.stop
            joining.unread_prompt = joining.unread_prompt[len(joining_at) :].clone()
        return tokens

    def _keep_only(self, jobs: Collection[Generation]) -> None:
        """Close the gaps, so that attention reads the cache's first rows without a copy."""
        before = len(self._rows)
        for index in reversed(range(before)):
            if self._rows[index].job in jobs:
                continue
            last = len(self._rows) - 1
            # The last decoding row fills the gap, and a joining row stays behind all of those.
            for source in [last - 1, last] if self._joining() else [last]:
                if source > index:
                    self._cache.move(source, index)
                    self._rows[index], index = self._rows[source], source
            self._rows.pop()
        if not self._rows:
            self._cache.release()
        elif len(self._rows) < before:
            self._cache.erase(len(self._rows), before)


def _goes_on(outcome: Outcome) -> bool:
    return not isinstance(outcome, Exception) and not outcome[1]
