"""Streaming text out of the shared decoder."""

import contextlib
from collections.abc import AsyncGenerator, Sequence

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Content, Text
from duplexfleet_workers.models.common.text.decoder import (
    Chooser,
    Generation,
    PromptPart,
    TextDecoder,
)
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

_MAX_BATCH = 64


class TextStreamer:
    """The event loop's side of a decoder: it turns a prompt into a stream of text.

    It owns the batcher that steps the decoder on the model's thread. Closing a stream removes its
    job from the batch, and a job's failure is raised from its stream alone.
    """

    def __init__(
        self, decoder: TextDecoder, vocabulary: Vocabulary, thread: ModelThread, max_new_tokens: int
    ) -> None:
        self.max_prompt_tokens = decoder.context_tokens - max_new_tokens
        self._vocabulary = vocabulary
        self._max_new_tokens = max_new_tokens
        self._batcher = thread.batcher(decoder.step, _MAX_BATCH)

    async def stream(
        self,
        prompt: Sequence[PromptPart],
        max_new_tokens: int | None = None,
        session: Session | None = None,
        choose: Chooser | None = None,
    ) -> AsyncGenerator[Content, None]:
        """Yield the answer in pieces, and count its tokens towards the usage of `session`.

        Raises `FleetError` if the prompt leaves too little of the context for an answer.
        """
        job = Generation(prompt, max_new_tokens or self._max_new_tokens, choose=choose)
        if job.prompt_tokens > self.max_prompt_tokens:
            raise FleetError(
                Code.LIMIT_EXCEEDED,
                f"the video and the question make {job.prompt_tokens} tokens, "
                f"which is over the model's limit of {self.max_prompt_tokens}",
            )
        if session:
            session.count_tokens(input_tokens=job.prompt_tokens)
        detokenize = self._vocabulary.detokenizer()
        async with contextlib.aclosing(self._batcher.stream(job)) as tokens:
            async for token in tokens:
                if session:
                    session.count_tokens(output_tokens=1)
                if text := detokenize(token):
                    yield Text(text)
