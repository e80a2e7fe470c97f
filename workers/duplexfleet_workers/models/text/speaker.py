"""Streaming text out of the shared decoder."""

import contextlib
from collections.abc import AsyncGenerator, Sequence

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Content, Text
from duplexfleet_workers.models.text.decoder import Decoder, Generation, PromptPart
from duplexfleet_workers.models.text.tokens import Vocabulary
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

_MAX_BATCH = 64


class Speaker:
    def __init__(
        self, decoder: Decoder, vocabulary: Vocabulary, thread: ModelThread, max_new_tokens: int
    ) -> None:
        self.max_prompt_tokens = decoder.context_tokens - max_new_tokens
        self._vocabulary = vocabulary
        self._max_new_tokens = max_new_tokens
        self._batcher = thread.batcher(decoder.step, _MAX_BATCH)

    async def speak(
        self,
        prompt: Sequence[PromptPart],
        max_new_tokens: int | None = None,
        session: Session | None = None,
    ) -> AsyncGenerator[Content, None]:
        """The tokens are counted towards `session`."""
        job = Generation(prompt, max_new_tokens or self._max_new_tokens)
        if job.prompt_tokens > self.max_prompt_tokens:
            raise FleetError(
                Code.LIMIT_EXCEEDED,
                f"the video and the question make {job.prompt_tokens} tokens, "
                f"which is over the model's limit of {self.max_prompt_tokens}",
            )
        if session:
            session.count_tokens(input_tokens=job.prompt_tokens)
        spell = self._vocabulary.speller()
        async with contextlib.aclosing(self._batcher.stream(job)) as tokens:
            async for token in tokens:
                if session:
                    session.count_tokens(output_tokens=1)
                if text := spell(token):
                    yield Text(text)
