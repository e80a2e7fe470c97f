"""A whole model in one file. Its "network" turns all callers' text to upper case, in one batch.

duplexfleet up shouter --adapter examples.shouter:Shouter
"""

from collections.abc import AsyncGenerator, Sequence

from duplexfleet.events import Content, Input, Text
from duplexfleet_workers.api import (
    Adapter,
    Batcher,
    Model,
    ModelSettings,
    ModelSpec,
    ModelThread,
    Session,
)


class Shouter(Model):
    spec = ModelSpec(id="shouter", input_modalities=("text",), output_modalities=("text",))

    def __init__(self, settings: ModelSettings, thread: ModelThread) -> None:
        self.network = thread.mapper(self.forward, max_batch=32)

    def forward(self, words: Sequence[str]) -> list[str]:
        return [word.upper() for word in words]

    async def open(self, session: Session) -> Adapter:
        return ShouterAdapter(session, self.network)


class ShouterAdapter(Adapter):
    def __init__(self, session: Session, network: Batcher[str, str]) -> None:
        self.session = session
        self.network = network

    async def handle(self, event: Input) -> None:
        if isinstance(event, Text):
            self.session.cancel_responses("replaced")
            self.session.respond(self.shout(event.text))

    async def shout(self, text: str) -> AsyncGenerator[Content, None]:
        for word in text.split():
            yield Text(await self.network.call(word) + "! ")
