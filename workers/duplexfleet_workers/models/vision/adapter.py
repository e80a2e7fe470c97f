"""When a vision session speaks. The rules are the same for every backend."""

import asyncio
import logging
from dataclasses import dataclass
from time import monotonic
from typing import Generic

import msgspec

from duplexfleet.conversation import Summary
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Cancel, Input, PlaybackAck, Text, Visual
from duplexfleet.limits import MAX_PROMPT_BYTES
from duplexfleet_workers.models.vision.viewer import Decision, Viewer, WindowT
from duplexfleet_workers.runtime.backlog import Backlog
from duplexfleet_workers.runtime.response import Reporter, Response
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1

# A quick gate sees every window of a burst. A slow one finds the older ones gone.
_MAX_GATE_WAIT_S = 0.25
_REMEMBERED_EVENTS = 4096


class _StoredOccasion(msgspec.Struct):
    windows: list[str]
    question: str | None
    decision: Decision | None


class _State(msgspec.Struct):
    version: int
    windows: list[str]  # The names of their parts.
    windows_received: int
    question: str | None
    seen_events: list[str]
    awaiting_gate: int = 0
    at_gate: _StoredOccasion | None = None
    speaking_of: _StoredOccasion | None = None  # A response in progress is made again.


@dataclass(frozen=True)
class _Window(Generic[WindowT]):
    name: str
    stored: bytes
    prepared: WindowT
    segment_id: str | None


@dataclass
class _Occasion(Reporter, Generic[WindowT]):
    """Windows to speak of: in answer to a question, or once the gate has decided so."""

    windows: list[_Window[WindowT]]
    question: str | None = None
    decision: Decision | None = None

    @property
    def prepared(self) -> tuple[WindowT, ...]:
        return tuple(window.prepared for window in self.windows)

    def started(self, index: int) -> Summary:
        about = {"cause": "gate" if self.question is None else "question"}
        if segment_id := self.windows[-1].segment_id:
            about["segment_id"] = segment_id
        return Summary(metadata=about)

    def stored(self) -> _StoredOccasion:
        names = [window.name for window in self.windows]
        return _StoredOccasion(names, self.question, self.decision)


class VisionAdapter(Adapter, Generic[WindowT]):
    """A question replaces whatever is being said. A remark never interrupts an answer."""

    def __init__(self, session: Session, viewer: Viewer[WindowT]) -> None:
        self.output_modalities = (viewer.output_modality,)
        self._session = session
        self._viewer = viewer
        self._windows: list[_Window[WindowT]] = []  # The newest, and those that await the gate.
        self._windows_received = 0
        self._awaiting_gate: Backlog[_Occasion[WindowT]] = Backlog(
            viewer.max_waiting_windows,
            lambda count: session.report_dropped("video", count),
            _MAX_GATE_WAIT_S,
        )
        self._gating: asyncio.Task[None] | None = None
        self._at_gate: _Occasion[WindowT] | None = None  # Or through it, and waiting to speak.
        self._seen_events: dict[str, None] = {}
        self._waiting_question: str | None = None  # Asked before the first window came.
        self._response: Response | None = None
        self._spoken_of: _Occasion[WindowT] = _Occasion([])

    async def handle(self, event: Input) -> None:
        # A commit or a request for a response has nothing to do: what is due has started already.
        match event:
            case Text(text):
                self._ask(text.strip())
            case Visual():
                await self._add_window(event)
                self._answer_if_possible()
            case Cancel():
                self._waiting_question = self._at_gate = None
                self._awaiting_gate.clear()
                if self._gating is not None:
                    self._gating.cancel()
                    self._gating = None
                await self._viewer.on_cancel()
            case PlaybackAck(cursor):
                await self._viewer.on_playback_ack(cursor)

    async def finish(self) -> None:
        if self._gating is not None:
            await asyncio.wait([self._gating])

    async def close(self) -> None:
        await self._viewer.close()

    def checkpoint(self) -> Checkpoint:
        occasions = self._at_gate, self._spoken_of if self._is_speaking() else None
        at_gate, speaking_of = (occasion.stored() if occasion else None for occasion in occasions)
        state = _State(
            CHECKPOINT_VERSION,
            [window.name for window in self._windows],
            self._windows_received,
            self._waiting_question,
            list(self._seen_events),
            len(self._awaiting_gate),
            at_gate,
            speaking_of,
        )
        older = [window for occasion in occasions if occasion for window in occasion.windows]
        parts = {"state": msgspec.msgpack.encode(state), "gate": self._viewer.checkpoint()}
        return parts | {window.name: window.stored for window in older + self._windows}

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)
        older = [name for o in (state.at_gate, state.speaking_of) if o for name in o.windows]
        windows: dict[str, _Window[WindowT]] = {}
        for name in sorted({*older, *state.windows}, key=lambda name: (len(name), name)):
            visual = msgspec.msgpack.decode(checkpoint[name], type=Visual)
            prepared = await self._viewer.prepare(visual)
            windows[name] = _Window(name, checkpoint[name], prepared, visual.segment_id)
        await self._viewer.restore(checkpoint["gate"])

        def occasion(stored: _StoredOccasion) -> _Occasion[WindowT]:
            return _Occasion([windows[n] for n in stored.windows], stored.question, stored.decision)

        self._windows = [windows[name] for name in state.windows]
        self._windows_received = state.windows_received
        self._seen_events = dict.fromkeys(state.seen_events)
        self._waiting_question = state.question
        self._answer_if_possible()
        if state.speaking_of:
            self._speak(occasion(state.speaking_of))
        if state.at_gate:
            self._at_gate = occasion(state.at_gate)
            self._wake_gate()
        for newer in reversed(range(state.awaiting_gate)):
            self._queue_for_gate(self._windows[: len(self._windows) - newer])

    def _ask(self, question: str) -> None:
        if len(question.encode()) > MAX_PROMPT_BYTES:
            message = f"the question is over the limit of {MAX_PROMPT_BYTES} bytes"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "data")
        if question:
            self._waiting_question = question
            self._answer_if_possible()

    async def _add_window(self, visual: Visual) -> None:
        prepared = await self._viewer.prepare(visual)
        self._windows_received += 1
        name = f"window-{self._windows_received}"
        self._windows.append(
            _Window(name, msgspec.msgpack.encode(visual), prepared, visual.segment_id)
        )
        self._queue_for_gate(self._windows)
        del self._windows[: -(self._viewer.window_size + max(len(self._awaiting_gate) - 1, 0))]

    def _answer_if_possible(self) -> None:
        if self._waiting_question is not None and self._windows:
            question, self._waiting_question = self._waiting_question, None
            self._speak(_Occasion(self._windows[-self._viewer.window_size :], question))

    def _queue_for_gate(self, windows: list[_Window[WindowT]]) -> None:
        if len(windows) >= (size := self._viewer.window_size):
            self._awaiting_gate.put(_Occasion(windows[-size:]), monotonic())
            self._wake_gate()

    def _wake_gate(self) -> None:
        if self._gating is None or self._gating.done():
            self._gating = self._session.spawn(self._run_gate())

    async def _run_gate(self) -> None:
        while self._at_gate or self._awaiting_gate:
            if self._at_gate is None:
                if self._viewer.waits_its_turn:
                    await self._until_free_to_remark()
                self._at_gate = self._awaiting_gate.take(monotonic())
            await self._remark_if_due(self._at_gate)
            self._at_gate = None

    async def _remark_if_due(self, occasion: _Occasion[WindowT]) -> None:
        try:
            occasion.decision = occasion.decision or await self._viewer.gate(occasion.prepared)
        except Exception:
            # The protocol keeps gate failures from the client, which did not ask for anything.
            log.exception("session %s: the gate failed", self._session.id)
            return
        if occasion.decision.should_respond and occasion.decision.event_id not in self._seen_events:
            await self._until_free_to_remark()
            self._remember(occasion.decision.event_id)
            self._speak(occasion)

    async def _until_free_to_remark(self) -> None:
        while self._response is not None and self._response.is_open:
            if self._spoken_of.question is None and not self._viewer.waits_its_turn:
                return
            await self._response.ended()

    def _is_speaking(self) -> bool:
        return self._response is not None and self._response.is_open

    def _remember(self, event_id: str | None) -> None:
        if event_id:
            self._seen_events[event_id] = None
            if len(self._seen_events) > _REMEMBERED_EVENTS:
                del self._seen_events[next(iter(self._seen_events))]

    def _speak(self, occasion: _Occasion[WindowT]) -> None:
        self._session.cancel_responses("replaced")
        contents = self._viewer.generate(occasion.prepared, occasion.question, occasion.decision)
        self._response, self._spoken_of = self._session.respond(contents, occasion), occasion
