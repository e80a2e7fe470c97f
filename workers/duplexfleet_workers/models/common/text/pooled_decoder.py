"""The decoder for a GPU: its cache is preallocated, and a step has one of a few shapes."""

import contextlib
import random
from collections.abc import Collection

import torch

from duplexfleet_workers.models.common.slots import SlotOwners
from duplexfleet_workers.models.common.text.decoder import (
    DecoderRow,
    Generation,
    NextToken,
    PromptCache,
    TextDecoder,
)
from duplexfleet_workers.models.common.text.runner import EMBEDDED, PassRunner, TokenRow
from duplexfleet_workers.models.common.text.sampling import NO_TOKEN, TopKSampler


class PooledDecoder(TextDecoder):
    """Gives each job a slot of the runner's pool, and reads from the device once in a step.

    When a job leaves, its slot stays with its prompt cache, so the session's next job copies
    nothing. A job that finds no free slot evicts the cache that has been idle for longest, whose
    session then reads its whole prompt again. While every slot has a job, others wait.
    """

    def __init__(self, runner: PassRunner, stop_tokens: Collection[int], slice_tokens: int) -> None:
        super().__init__(runner.network, stop_tokens, slice_tokens)
        self.slots, self.context_tokens = runner.pool.slots, runner.pool.context_tokens
        self._runner, self._pool = runner, runner.pool
        self._idle_caches = SlotOwners[PromptCache](runner.pool.slots)
        self._slot_of: dict[DecoderRow, int] = {}

    def copy_of(self, cache: PromptCache) -> PromptCache:
        """This decoder never writes to a prompt cache's tensor, so the copy shares it."""
        if cache.keys_and_values is None:
            return PromptCache()
        return PromptCache(cache.tokens, cache.keys_and_values)

    def _add_cache_row(self, row: DecoderRow) -> None:
        cache = row.job.prompt_cache
        slot = self._idle_caches.slot_of(cache) if cache else None
        if slot is None:
            slot, evicted = self._idle_caches.take(busy=self._slot_of.values())
            if evicted:
                evicted.tokens = ()
            if cache and cache.keys_and_values is not None:
                self._pool.write(slot, cache.keys_and_values, row.length)
        self._pool.clear(slot, start=row.length)
        self._idle_caches.assign(slot, None)
        self._slot_of[row] = slot

    def _forward(self, prefilling: DecoderRow | None) -> list[NextToken]:
        rows = [row for row in self._rows if row.tokens]
        inputs = [self._input_for(row, row.tokens[-1], row.length + 1) for row in rows]
        tail = None
        if prefilling and self._prefill_up_to_tail(prefilling):
            # Only the first rows of a pass are sampled, so the prompt's last token goes first.
            tail = prefilling.unread_prompt.flip(0)
            lengths = range(prefilling.length + len(tail), prefilling.length, -1)
            inputs += [self._input_for(prefilling, EMBEDDED, length) for length in lengths]
            rows.append(prefilling)
        if not rows:
            return []
        on_host = [index for index, row in enumerate(rows) if _chooses_on_host(row.job)]
        tokens, logits = self._runner.decode(inputs, tail, on_host)
        logits_of = dict(zip(on_host, logits, strict=True))
        if prefilling and tail is not None:
            prefilling.unread_prompt = tail[:0]  # This frees the whole prompt's embeddings.
        next_tokens = []
        for index, row in enumerate(rows):
            if tokens[index] == NO_TOKEN:
                row.length = 0  # Its keys are of no use to the session's next job either.
                error = ValueError("the language model's scores are not numbers")
                next_tokens.append(NextToken(row, error, None))
            else:
                row.length = inputs[index].length
                next_tokens.append(NextToken(row, tokens[index], logits_of.get(index)))
        return next_tokens

    def _prefill_up_to_tail(self, row: DecoderRow) -> bool:
        """Read a slice of the prompt if need be. Return whether a decode pass can take the rest."""
        if len(row.unread_prompt) > self._runner.tail_tokens:
            count = min(self.slice_tokens, len(row.unread_prompt) - 1)
            self._runner.prefill(self._slot_of[row], row.length, row.unread_prompt[:count])
            row.length += count
            row.unread_prompt = row.unread_prompt[count:]
        return len(row.unread_prompt) <= self._runner.tail_tokens

    def _input_for(self, row: DecoderRow, token: int, length: int) -> TokenRow:
        choose = row.job.choose
        temperature = choose.temperature if isinstance(choose, TopKSampler) else 0.0
        return TokenRow(token, self._slot_of[row], length, temperature, random.random())

    def _keep_only(self, jobs: Collection[Generation]) -> None:
        for row in [row for row in self._rows if row.job not in jobs]:
            self._rows.remove(row)
            slot, cache = self._slot_of.pop(row), row.job.prompt_cache
            if cache and row.job.exports_cache:
                # Without memory for the copy, the session's next job just reads its whole prompt.
                with contextlib.suppress(torch.OutOfMemoryError):
                    cache.keys_and_values = self._pool.read(slot, row.length)
                    cache.tokens = row.cached_ids
            elif cache:
                self._idle_caches.assign(slot, cache)
                cache.tokens = row.cached_ids


def _chooses_on_host(job: Generation) -> bool:
    return job.choose is not None and not isinstance(job.choose, TopKSampler)
