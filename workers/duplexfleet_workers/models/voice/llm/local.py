"""The language stage on this worker's own decoder."""

import asyncio
import contextlib
import json  # The exact text that it writes becomes the model's tokens.
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoTokenizer

from duplexfleet.conversation import Setup, new_id
from duplexfleet.events import CallDelta, Text
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.decoder import Chooser, Generation, PromptCache
from duplexfleet_workers.models.common.text.preallocation import CacheBudget, preallocate_on_gpu
from duplexfleet_workers.models.common.text.sampling import not_stopping_at_once, sampler
from duplexfleet_workers.models.common.text.schemas import SchemaConstraints
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.models.voice.llm import cut_replies, tool_prompts
from duplexfleet_workers.models.voice.llm.chat_template import ChatTemplate
from duplexfleet_workers.models.voice.llm.loading import load_decoder
from duplexfleet_workers.models.voice.llm.openings import OpeningCache
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.models.voice.reply_model import Meter, ReplyModel, ReplyPiece
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

_MAX_BATCH = 64
_CACHE_SLOTS = 20  # For a worker's default number of calls, and a few out-of-band responses.
_SPARE_CONTEXT_TOKENS = 256  # A prompt is fitted by estimates of the template's own tokens.
_CPU_REPREFILL_TOKENS = 512  # About what a CPU can prefill while the caller asks a question.


@dataclass
class _SessionCache:
    prompt_cache: PromptCache = field(default_factory=PromptCache)
    # A prefill and a reply must not write to the KV cache at the same time.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class LocalLlm(ReplyModel):
    """A causal language model in this process, which decodes all sessions' replies in one batch.

    It owns the weights and a KV cache for each session, which is kept from turn to turn until
    `forget`, or until a GPU's decoder evicts it. An out-of-band response gets a cache of its own,
    so that it neither waits for the conversation's nor overwrites it. After a move, the successor
    prefills the history again.
    """

    calls_tools = True
    takes_guesses = True

    def __init__(
        self,
        name: str,
        folder: str,
        device: torch.device,
        dtype: torch.dtype,
        settings: VoiceSettings,
        thread: ModelThread,
        checks: SelfChecks | None = None,
    ) -> None:
        trust = {"trust_remote_code": settings.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(folder, **trust)
        decoder = load_decoder(folder, device, dtype, hub.is_quantised(settings), **trust)
        is_trained_on_tools = tool_prompts.is_smollm2_1_7b(decoder.network.config)
        slot_tokens = settings.context_tokens + _SPARE_CONTEXT_TOKENS
        budget = CacheBudget(slot_tokens, settings.kv_cache_gb, _CACHE_SLOTS)
        decoder = preallocate_on_gpu(decoder, budget, checks or SelfChecks())
        self.id = name
        self.cache_slots = decoder.slots
        self._copy_of = decoder.copy_of
        self.stop_tokens = decoder.stop_tokens
        self.vocabulary = Vocabulary(tokenizer)
        self.schema_constraints = SchemaConstraints(tokenizer, decoder.vocabulary_size)
        self.batcher = thread.batcher(decoder.step, _MAX_BATCH)
        context_tokens = min(settings.context_tokens, decoder.context_tokens)
        reprefill_tokens = _CPU_REPREFILL_TOKENS if device.type == "cpu" else context_tokens
        self._template = ChatTemplate(tokenizer, self.vocabulary, context_tokens, reprefill_tokens)
        self.chooses_tools = self._template.supports_tools or is_trained_on_tools
        # Rendering a prompt here makes a template that refuses system messages fail at start-up,
        # and not in the first session.
        self._warm_up_tokens = self._template.prefill_tokens(Prompt(Setup(instructions="."), [], 1))
        self._caches: dict[Session, _SessionCache] = {}
        self._openings = OpeningCache(context_tokens)

    async def warm_up(self) -> None:
        async for _ in self.batcher.stream(Generation([self._warm_up_tokens], 2)):
            pass

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        cache = self._caches.setdefault(session, _SessionCache())
        async with cache.lock:
            tokens = await session.run_blocking(self._template.prefill_tokens, prompt)
            if opening := self._openings.find(tokens):
                cache.prompt_cache = await session.run_blocking(self._copy_of, opening)
                return
            job = Generation([tokens], 1, cache.prompt_cache, exports_cache=not prompt.items)
            async with contextlib.aclosing(self.batcher.stream(job)) as generated:
                async for _ in generated:
                    pass
            if job.exports_cache:
                self._openings.add(await session.run_blocking(self._copy_of, cache.prompt_cache))

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        cache = (
            _SessionCache()
            if prompt.is_aside
            else self._caches.setdefault(session, _SessionCache())
        )
        tokens = await session.run_blocking(self._template.tokens, prompt)
        async with cache.lock:
            meter.input_tokens = len(tokens)
            generator = _ReplyGenerator(self, session, prompt, meter, tokens, cache.prompt_cache)
            async with contextlib.aclosing(generator.pieces()) as pieces:
                async for piece in pieces:
                    yield piece

    async def forget(self, session: Session) -> None:
        self._caches.pop(session, None)


@dataclass
class _ReplyGenerator:
    """One reply, generated in segments: free text, then a tool's name, then its arguments.

    The markup around a call is forced into the tokens, and the name and arguments are constrained
    by a grammar, so even a small model's calls are valid. Each segment is a job of its own, which
    reuses the KV cache of those before it.
    """

    model: LocalLlm
    session: Session
    prompt: Prompt
    meter: Meter
    tokens: list[int]
    prompt_cache: PromptCache
    has_begun: bool = False

    async def pieces(self) -> AsyncGenerator[ReplyPiece, None]:
        setup, tools = self.prompt.setup, {tool.name: tool for tool in self.prompt.tools}
        must_call, has_called = setup.tool_choice == "required", False
        while not self.meter.is_cut_short:
            if not must_call:
                detector, began_at = tool_prompts.ToolCallDetector(), len(self.tokens)
                async with contextlib.aclosing(self._generate_words()) as texts:
                    async for text in texts:
                        shown = detector.feed(text) if tools else text
                        # Only another call may follow a call. Words would be an invented result.
                        if has_called and shown.strip():
                            return
                        if shown and not has_called:
                            yield Text(shown)
                        if detector.has_seen_call:
                            break
                if (rest := detector.flush()) and not has_called:
                    yield Text(rest)
                if not detector.has_seen_call:
                    return
                # The last token may hold the tag and more. So the segment's tokens are replaced by
                # those of the text before the tag, and the call's markup is forced.
                written = self.model.vocabulary.text(self.tokens[began_at:])
                self.tokens[began_at:] = []
                self._force_text(written.partition(tool_prompts.CALL_BEGINS)[0])
            if (name := await self._choose_tool(list(tools))) is None:
                return
            call_id = new_id("call")
            yield CallDelta(call_id, name, "")
            self._force_text(tool_prompts.BEFORE_ARGUMENTS)
            schema = tool_prompts.arguments_schema(tools[name])
            async with contextlib.aclosing(self._generate_json(schema)) as texts:
                async for text in texts:
                    yield CallDelta(call_id, name, text)
            self._force_text(tool_prompts.CALL_ENDS)
            # A model that is not trained on tools would only copy the call that it has just made.
            if not (setup.parallel_tool_calls and self.model.chooses_tools) or setup.required_tool:
                return
            must_call, has_called = False, True

    async def _choose_tool(self, names: list[str]) -> str | None:
        self._force_text(tool_prompts.BEFORE_NAME)
        if len(names) == 1:
            self._force_text(f" {json.dumps(names[0])}")
            return names[0]
        async with contextlib.aclosing(self._generate_json({"enum": names})) as texts:
            written = "".join([text async for text in texts])
        return None if self.meter.is_cut_short else str(json.loads(written))

    def _force_text(self, text: str) -> None:
        """Append `text` as if the model had generated it."""
        self.tokens += self.model.vocabulary.markup(text)
        self._count_output_tokens()

    def _count_output_tokens(self) -> None:
        written = len(self.tokens) - self.meter.input_tokens
        self.meter.output_tokens = min(written, self.prompt.max_new_tokens)

    async def _generate_words(self) -> AsyncGenerator[str, None]:
        detokenize, last_char = self.model.vocabulary.detokenizer(), ""
        choose = usual = sampler(self.prompt.setup.temperature)
        for _ in range(1 + cut_replies.MAX_REFUSED_STOPS):
            async with contextlib.aclosing(self._generate_tokens(choose)) as tokens:
                async for token in tokens:
                    if text := detokenize(token):
                        last_char = text[-1]
                        yield text
            if cut_replies.may_stop_after(last_char, self.prompt):
                return
            choose = not_stopping_at_once(usual, self.model.stop_tokens)

    async def _generate_json(self, schema: dict[str, Any]) -> AsyncGenerator[str, None]:
        usual = sampler(self.prompt.setup.temperature)
        constraints, detokenize = self.model.schema_constraints, self.model.vocabulary.detokenizer()
        choose = await self.session.run_blocking(constraints.chooser_for, schema, usual)
        async with contextlib.aclosing(self._generate_tokens(choose)) as tokens:
            async for token in tokens:
                if text := detokenize(token):
                    yield text

    async def _generate_tokens(self, choose: Chooser | None) -> AsyncGenerator[int, None]:
        limit = self.meter.input_tokens + self.prompt.max_new_tokens
        if len(self.tokens) < limit:
            job = Generation(
                [list(self.tokens)], limit - len(self.tokens), self.prompt_cache, choose
            )
            async with contextlib.aclosing(self.model.batcher.stream(job)) as tokens:
                async for token in tokens:
                    self.tokens.append(token)
                    self._count_output_tokens()
                    if not self.has_begun:
                        self.has_begun = True
                        self.meter.cached_tokens = self.prompt_cache.reused_tokens
                    yield token
        self.meter.is_cut_short = len(self.tokens) >= limit
