"""Qwen3-Omni, which hears the caller and answers in a voice of its own."""

import contextlib
import secrets
import traceback
from collections.abc import AsyncGenerator, Sequence

import numpy as np
import torch

from duplexfleet.conversation import Item, Message, ToolCall
from duplexfleet.events import Text
from duplexfleet_workers.models.voice.replies.omni_network import (
    OmniNetwork,
    Question,
    Step,
    Steps,
    Turn,
)
from duplexfleet_workers.models.voice.replies.prompt import Prompt, text_of
from duplexfleet_workers.models.voice.replies.seam import AudioSpec, Meter, Piece, ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

_MAX_REPLIES = 64  # Any more wait until one has ended.


class OmniModel(ReplyModel):
    """Replies take turns on the model thread, a step each. Nothing is kept between them."""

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
    ) -> None:
        self.id = name
        self._network = OmniNetwork(folder, device, dtype)
        self.voices = self._network.voices
        self.audio = AudioSpec(24_000) if self.voices else None
        self._context_tokens = min(settings.context_tokens, self._network.context_tokens)
        self._thread = thread
        self._running: set[Steps] = set()
        self._batcher = thread.batcher(self._step, _MAX_REPLIES)

    async def warm_up(self) -> None:
        await self._thread.load(self._rehearse)

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[Piece, None]:
        speaks = prompt.setup.speaks and self.voices
        voice = (prompt.setup.voice or self.voices[0]) if speaks else None
        question = await session.run_blocking(self._question, prompt)
        meter.input_tokens = len(question.tokens)
        meter.input_audio_tokens = int(question.is_audio.sum())
        job = self._network.answer(
            question, prompt.max_new_tokens, prompt.setup.temperature, voice, _new_seed()
        )
        spell = self._network.vocabulary.speller()
        async with contextlib.aclosing(self._batcher.stream(job)) as steps:
            async for step in steps:
                meter.is_cut_short |= step.is_cut_short
                if step.token is not None:
                    meter.output_tokens += 1
                    if text := spell(step.token):
                        yield Text(text)
                if step.codes is not None:
                    meter.output_tokens += 1
                    meter.output_audio_tokens += 1
                if step.waveform is not None:
                    yield step.waveform

    def _question(self, prompt: Prompt) -> Question:
        network, instructions = self._network, prompt.setup.instructions
        opening = [network.turn("system", instructions)] if instructions else []
        turns = {id(item): self._turns(item, prompt) for item in prompt.items}
        taken_tokens = _tokens_in(opening) + len(network.header) + prompt.max_new_tokens
        kept = prompt.fitted(
            lambda item: _tokens_in(turns[id(item)]), self._context_tokens - taken_tokens
        )
        return network.question([*opening, *(turn for item in kept for turn in turns[id(item)])])

    def _turns(self, item: Item, prompt: Prompt) -> list[Turn]:
        """One turn, if the item has anything to read or hear. Tool calls are just text."""
        if not isinstance(item, Message):
            role = "assistant" if isinstance(item, ToolCall) else "user"
        elif item.role == "user" and item.id in prompt.recordings:
            return [self._network.turn("user", item.text, prompt.recordings[item.id])]
        else:
            role = item.role
        return [self._network.turn(role, text)] if (text := text_of(item)) else []

    def _step(self, jobs: Sequence[Steps]) -> list[tuple[Sequence[Step], bool] | Exception]:
        for cancelled in self._running.difference(jobs):
            cancelled.close()  # Its caches go with it, whoever still holds the generator.
        self._running = set(jobs)
        return [_advance(job) for job in jobs]

    def _rehearse(self) -> None:
        network = self._network
        question = network.question([network.turn("user", "Hello.", np.zeros(16_000, np.float32))])
        for step in network.answer(question, 4, 0.0, next(iter(self.voices), None), seed=0):
            if step.waveform is not None:
                return


def _advance(job: Steps) -> tuple[Sequence[Step], bool] | Exception:
    try:
        return [next(job)], False
    except StopIteration:
        return [], True
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Else the error would keep the caches alive.
        return error


def _tokens_in(turns: Sequence[Turn]) -> int:
    return sum(len(turn.tokens) for turn in turns)


def _new_seed() -> int:
    return secrets.randbits(32)
