"""The language stage on this worker's own decoder."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from duplexfleet.conversation import Setup, new_id
from duplexfleet.events import CallDelta, Text
from duplexfleet_workers.models.text.checkpoints import decoder_for
from duplexfleet_workers.models.text.choosing import Grammars, sampler
from duplexfleet_workers.models.text.decoder import Generation, Memory
from duplexfleet_workers.models.text.tokens import Vocabulary
from duplexfleet_workers.models.voice.replies import tool_talk
from duplexfleet_workers.models.voice.replies.chat_template import ChatTemplate
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.models.voice.replies.seam import Meter, Piece, ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.weights import load_whole
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

_MAX_BATCH = 64
_CPU_REREAD_TOKENS = 512  # About what a CPU reads while the caller asks a question.


@dataclass
class _Caller:
    memory: Memory = field(default_factory=Memory)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # One job at a time has the memory.


class LocalModel(ReplyModel):
    calls_tools = True

    def __init__(
        self,
        name: str,
        folder: str,
        device: torch.device,
        dtype: torch.dtype,
        settings: VoiceSettings,
        thread: ModelThread,
    ) -> None:
        trust = {"trust_remote_code": settings.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(folder, **trust)
        model = load_whole(AutoModelForCausalLM, folder, dtype=dtype, **trust).to(device)
        decoder = decoder_for(model, model.get_decoder())
        self.id = name
        self.vocabulary = Vocabulary(tokenizer)
        self.grammars = Grammars(tokenizer, model.config.vocab_size)
        self.batcher = thread.batcher(decoder.step, _MAX_BATCH)
        context_tokens = min(settings.context_tokens, decoder.context_tokens)
        reread_tokens = _CPU_REREAD_TOKENS if device.type == "cpu" else context_tokens
        self._template = ChatTemplate(tokenizer, self.vocabulary, context_tokens, reread_tokens)
        self.chooses_tools = self._template.knows_tools
        # A template that refuses a system message should say so now, not at the first call.
        self._first_tokens = self._template.tokens_ahead(Prompt(Setup(instructions="."), [], 1))
        self._callers: dict[Session, _Caller] = {}

    async def warm_up(self) -> None:
        async for _ in self.batcher.stream(Generation([self._first_tokens], 2)):
            pass

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        caller = self._callers.setdefault(session, _Caller())
        async with caller.turn:
            tokens = await session.run_blocking(self._template.tokens_ahead, prompt)
            job = Generation([tokens], 1, caller.memory)
            async with contextlib.aclosing(self.batcher.stream(job)) as unwanted:
                async for _ in unwanted:
                    pass

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[Piece, None]:
        caller = _Caller() if prompt.is_aside else self._callers.setdefault(session, _Caller())
        tokens = await session.run_blocking(self._template.tokens, prompt)
        async with caller.turn:
            meter.input_tokens = len(tokens)
            draft = _Draft(self, session, prompt, meter, tokens, caller.memory)
            async with contextlib.aclosing(draft.pieces()) as pieces:
                async for piece in pieces:
                    yield piece

    async def forget(self, session: Session) -> None:
        self._callers.pop(session, None)


@dataclass
class _Draft:
    """One reply, written in stretches: free text, then a tool's name, then its arguments.

    What frames a call is written for the model, and the rest is held to the tool's schema, so
    even a small model's calls are valid. The memory spares each stretch the ones before it.
    """

    model: LocalModel
    session: Session
    prompt: Prompt
    meter: Meter
    tokens: list[int]
    memory: Memory
    has_begun: bool = False

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        setup, tools = self.prompt.setup, {tool.name: tool for tool in self.prompt.tools}
        must_call = setup.tool_choice == "required"
        while not self.meter.is_cut_short:
            if not must_call:
                watch, began_at = tool_talk.CallWatch(), len(self.tokens)
                async with contextlib.aclosing(self._stretch(None)) as texts:
                    async for text in texts:
                        if shown := watch.feed(text) if tools else text:
                            yield Text(shown)
                        if watch.has_seen_call:
                            break
                if rest := watch.flush():
                    yield Text(rest)
                if not watch.has_seen_call:
                    return
                written = self.model.vocabulary.text(self.tokens[began_at:])
                self.tokens[began_at:] = []
                self._write(written.partition(tool_talk.CALL_BEGINS)[0])
            if (name := await self._choose_tool(list(tools))) is None:
                return
            call_id = new_id("call")
            yield CallDelta(call_id, name, "")
            self._write(tool_talk.BEFORE_ARGUMENTS)
            schema = tool_talk.arguments_schema(tools[name])
            async with contextlib.aclosing(self._stretch(schema)) as texts:
                async for text in texts:
                    yield CallDelta(call_id, name, text)
            self._write(tool_talk.CALL_ENDS)
            if not setup.parallel_tool_calls or setup.required_tool:
                return
            must_call = False

    async def _choose_tool(self, names: list[str]) -> str | None:
        self._write(tool_talk.BEFORE_NAME)
        if len(names) == 1:
            self._write(f" {json.dumps(names[0])}")
            return names[0]
        async with contextlib.aclosing(self._stretch({"enum": names})) as texts:
            written = "".join([text async for text in texts])
        return None if self.meter.is_cut_short else str(json.loads(written))

    def _write(self, text: str) -> None:
        self.tokens += self.model.vocabulary.markup(text)
        self._count()

    def _count(self) -> None:
        written = len(self.tokens) - self.meter.input_tokens
        self.meter.output_tokens = min(written, self.prompt.max_new_tokens)

    async def _stretch(self, schema: dict[str, Any] | None) -> AsyncGenerator[str, None]:
        limit = self.meter.input_tokens + self.prompt.max_new_tokens
        if len(self.tokens) < limit:
            choose = sampler(self.prompt.setup.temperature)
            if schema is not None:
                choose = await self.session.run_blocking(
                    self.model.grammars.held_to, schema, choose
                )
            job = Generation([list(self.tokens)], limit - len(self.tokens), self.memory, choose)
            spell = self.model.vocabulary.speller()
            async with contextlib.aclosing(self.model.batcher.stream(job)) as tokens:
                async for token in tokens:
                    self.tokens.append(token)
                    self._count()
                    if not self.has_begun:
                        self.has_begun, self.meter.cached_tokens = True, self.memory.reused_tokens
                    if text := spell(token):
                        yield text
        self.meter.is_cut_short = len(self.tokens) >= limit
