"""Items that the caller puts into the conversation, or asks to see."""

from msgspec.structs import replace

from duplexfleet.conversation import Item, Message, Reference, Setup, Speech, ToolResult, new_id
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.events import ItemAdded, ItemDeleted, ItemDone, ItemRetrieved, Respond
from duplexfleet.formats import PCM_16K, AudioFormat
from duplexfleet.media import audio
from duplexfleet_workers.models.voice.hearing.listener import Listener
from duplexfleet_workers.models.voice.hearing.scribe import Scribe
from duplexfleet_workers.models.voice.history import Entry, History
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.runtime.session import Session


class Editor:
    def __init__(self, session: Session, stages: Stages, history: History, scribe: Scribe) -> None:
        self._session = session
        self._stages = stages
        self._history = history
        self._scribe = scribe

    async def create(self, item: Item, after: str | None, setup: Setup) -> None:
        item = item.but(id=item.id or new_id("item"))
        if after:
            self._history.get(after, field="previous_item_id")
        is_being_spoken = any(u.item_id == item.id for u in self._scribe.utterances)
        if is_being_spoken or self._history.find(item.id):
            message = f"the conversation already has an item with the id {excerpt(item.id)}"
            raise FleetError(Code.ITEM_CREATE_DUPLICATE_ITEM_ID, message, "item.id")
        if isinstance(item, ToolResult) and not self._history.has_call(item.call_id):
            message = f"the conversation has no function call with the id {excerpt(item.call_id)}"
            raise FleetError(Code.ITEM_NOT_FOUND, message, "item.call_id")
        pcm = None
        if isinstance(item, Message) and item.speech:
            if item.speech.transcript is None:
                pcm = await self._listen(item, self._scribe, setup)
            item = item.but(speech=Speech(item.speech.transcript))
        self.add(item, pcm, after)

    def add(self, item: Item, pcm: bytes | None, after: str | None = None) -> None:
        entry = Entry(item)
        for item_id in self._history.insert(entry, after):
            self._session.announce(ItemDeleted(item_id))
        if pcm:
            self._history.record(item.id, pcm)
        previous_id = self._history.previous_id(entry)
        self._session.announce(ItemAdded(item, previous_id))
        self._session.announce(ItemDone(item, previous_id))
        self._scribe.report()

    async def retrieve(self, item_id: str, setup: Setup) -> None:
        item = self._history.get(item_id, Code.ITEM_RETRIEVE_INVALID_ITEM_ID).as_heard
        if (pcm := self._history.recordings.get(item_id)) and isinstance(item, Message):
            data = await self._session.run_blocking(_converted, pcm, setup.input_format)
            item = item.but(speech=(item.speech or Speech()).but(audio=data))
        self._session.announce(ItemRetrieved(item))

    async def transcribe_input(self, request: Respond, setup: Setup) -> Respond:
        """A response's own input is in no conversation, so nobody is told of its transcripts."""
        if not request.items:
            return request
        unreported, heard = setup.but(reports_transcripts=False), dict[str, str]()
        scribe = Scribe(
            self._session, self._stages.recognizer, lambda: unreported, heard.__setitem__
        )
        items: list[Item | Reference] = []
        for item in request.items:
            if isinstance(item, Message) and item.speech:
                if (text := item.speech.transcript) is None:
                    item = item.but(id=new_id("item"))
                    await self._listen(item, scribe, setup)
                    scribe.report()
                    await scribe.transcribed({item.id})
                    text = heard[item.id]
                item = item.but(speech=Speech(text))
            items.append(item)
        return replace(request, items=tuple(items))

    async def _listen(self, item: Message, scribe: Scribe, setup: Setup) -> bytes | None:
        assert item.speech is not None
        listener = Listener(self._session, self._stages.vad, scribe, item.id)
        as_one_turn = setup.but(detects_turns=False)
        async for _ in listener.hear(item.speech.audio or b"", as_one_turn):
            pass
        return (await listener.commit(as_one_turn)).pcm


def _converted(pcm: bytes, layout: AudioFormat) -> bytes:
    samples = audio.resample(audio.decode(pcm, PCM_16K), PCM_16K.rate_hz, layout.rate_hz)
    return audio.encode(samples, layout)
