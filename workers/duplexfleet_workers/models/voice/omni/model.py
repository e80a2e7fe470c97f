"""Qwen3-Omni as a `ReplyModel`: it takes the caller's audio, and answers in its own voices."""

import contextlib
import secrets
import traceback
from collections.abc import AsyncGenerator, Sequence

import numpy as np
import torch

from duplexfleet.conversation import Item, Message, ToolCall
from duplexfleet.events import Text
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.voice.omni.network import (
    OmniInput,
    OmniNetwork,
    OmniStep,
    OmniSteps,
    TokenizedTurn,
)
from duplexfleet_workers.models.voice.prompt import Prompt, text_of
from duplexfleet_workers.models.voice.reply_model import AudioSpec, Meter, ReplyModel, ReplyPiece
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

_MAX_REPLIES = 64  # Any more wait until one has ended.


class OmniModel(ReplyModel):
    """Runs each reply as a generator on the model thread, one step of each reply in a round.

    A reply's caches live in its generator, and nothing is kept from one reply to the next. A reply
    that fails or is cancelled frees them at once, and the others go on.
    """

    description = "Qwen3-Omni: speech to speech in one model"
    listens = True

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
        self.id = name
        self._network = OmniNetwork.load(folder, device, dtype)
        if self._network.code_predictor is not None:
            self._network.code_predictor.capture(checks or SelfChecks())
        self.voices = self._network.voices
        self.audio = AudioSpec(24_000) if self.voices else None
        self._context_tokens = min(settings.context_tokens, self._network.context_tokens)
        self._thread = thread
        self._running: set[OmniSteps] = set()
        self._batcher = thread.batcher(self._step, _MAX_REPLIES)

    async def warm_up(self) -> None:
        await self._thread.load(self._warm_up_network)

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        speaks = prompt.setup.speaks and self.voices
        voice = (prompt.setup.voice or self.voices[0]) if speaks else None
        inputs = await session.run_blocking(self._inputs_for, prompt)
        meter.input_tokens = len(inputs.tokens)
        meter.input_audio_tokens = int(inputs.is_audio.sum())
        job = self._network.generate(
            inputs, prompt.max_new_tokens, prompt.setup.temperature, voice, _new_seed()
        )
        detokenize = self._network.vocabulary.detokenizer()
        async with contextlib.aclosing(self._batcher.stream(job)) as steps:
            async for step in steps:
                meter.is_cut_short |= step.is_cut_short
                if step.token is not None:
                    meter.output_tokens += 1
                    if text := detokenize(step.token):
                        yield Text(text)
                if step.codes is not None:
                    meter.output_tokens += 1
                    meter.output_audio_tokens += 1
                if step.waveform is not None:
                    yield step.waveform

    def _inputs_for(self, prompt: Prompt) -> OmniInput:
        network, instructions = self._network, prompt.setup.instructions
        opening = [network.tokenize_turn("system", instructions)] if instructions else []
        turns = {id(item): self._turns(item, prompt) for item in prompt.items}
        taken_tokens = _tokens_in(opening) + len(network.header) + prompt.max_new_tokens
        kept = prompt.fitting_items(
            lambda item: _tokens_in(turns[id(item)]), self._context_tokens - taken_tokens
        )
        return network.inputs([*opening, *(turn for item in kept for turn in turns[id(item)])])

    def _turns(self, item: Item, prompt: Prompt) -> list[TokenizedTurn]:
        """One turn if the item has text or audio, or else none. Tool calls are given as text."""
        if not isinstance(item, Message):
            role = "assistant" if isinstance(item, ToolCall) else "user"
        elif item.role == "user" and item.id in prompt.recordings:
            return [self._network.tokenize_turn("user", item.text, prompt.recordings[item.id])]
        else:
            role = item.role
        return [self._network.tokenize_turn(role, text)] if (text := text_of(item)) else []

    def _step(self, jobs: Sequence[OmniSteps]) -> list[tuple[Sequence[OmniStep], bool] | Exception]:
        for cancelled in self._running.difference(jobs):
            # Closing frees the caches, even if something still refers to the generator.
            cancelled.close()
        self._running = set(jobs)
        return [_advance(job) for job in jobs]

    def _warm_up_network(self) -> None:
        network = self._network
        inputs = network.inputs(
            [network.tokenize_turn("user", "Hello.", np.zeros(16_000, np.float32))]
        )
        for step in network.generate(inputs, 4, 0.0, next(iter(self.voices), None), seed=0):
            if step.waveform is not None:
                return


def _advance(job: OmniSteps) -> tuple[Sequence[OmniStep], bool] | Exception:
    try:
        return [next(job)], False
    except StopIteration:
        return [], True
    except Exception as error:
        # The traceback's frames would keep the reply's caches alive as long as the error.
        traceback.clear_frames(error.__traceback__)
        return error


def _tokens_in(turns: Sequence[TokenizedTurn]) -> int:
    return sum(len(turn.tokens) for turn in turns)


def _new_seed() -> int:
    return secrets.randbits(32)
