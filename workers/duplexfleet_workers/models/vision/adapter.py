"""When a vision session speaks. The rules are the same for every backend."""

import asyncio
import logging
from collections import deque
from time import monotonic
from typing import Generic

import msgspec

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Cancel, Input, PlaybackAck, Text, Visual
from duplexfleet.limits import MAX_PROMPT_BYTES
from duplexfleet_workers.models.vision.viewer import Decision, Viewer, WindowT
from duplexfleet_workers.runtime.backlog import Backlog
from duplexfleet_workers.runtime.response import Response
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1

# A quick gate sees every window of a burst. A slow one finds the older ones gone.
_MAX_GATE_WAIT_S = 0.25
_REMEMBERED_EVENTS = 4096


class _State(msgspec.Struct):
    version: int
    windows: list[str]  # The names of their parts.
    windows_received: int
    question: str | None
    seen_events: list[str]
    gate_is_due: bool


class VisionAdapter(Adapter, Generic[WindowT]):
    """A question replaces whatever is being said. A remark never interrupts an answer."""

    def __init__(self, session: Session, viewer: Viewer[WindowT]) -> None:
        self.output_modalities = (viewer.output_modality,)
        self._session = session
        self._viewer = viewer
        self._windows: deque[WindowT] = deque(maxlen=viewer.window_size)
        self._stored_windows: deque[tuple[str, bytes]] = deque(maxlen=viewer.window_size)
        self._windows_received = 0
        self._awaiting_gate: Backlog[tuple[WindowT, ...]] = Backlog(
            viewer.max_waiting_windows,
            lambda count: session.report_dropped("video", count),
            _MAX_GATE_WAIT_S,
        )
        self._gating: asyncio.Task[None] | None = None
        self._seen_events: dict[str, None] = {}
        self._waiting_question: str | None = None  # Asked before the first window came.
        self._response: Response | None = None
        self._response_question: str | None = None

    async def handle(self, event: Input) -> None:
        # A commit or a request for a response has nothing to do: what is due has started already.
        match event:
            case Text(text):
                self._ask(text.strip())
            case Visual():
                await self._add_window(event)
                self._queue_for_gate()
                self._answer_if_possible()
            case Cancel():
                self._waiting_question = None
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
        state = _State(
            CHECKPOINT_VERSION,
            [name for name, _ in self._stored_windows],
            self._windows_received,
            # An answer in progress is made again.
            self._response_question if self._is_speaking() else self._waiting_question,
            list(self._seen_events),
            gate_is_due=self._gating is not None and not self._gating.done(),
        )
        parts = {"state": msgspec.msgpack.encode(state), "gate": self._viewer.checkpoint()}
        return parts | dict(self._stored_windows)

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)
        self._windows_received = state.windows_received - len(state.windows)
        for name in state.windows:
            await self._add_window(msgspec.msgpack.decode(checkpoint[name], type=Visual))
        await self._viewer.restore(checkpoint["gate"])
        self._seen_events = dict.fromkeys(state.seen_events)
        self._waiting_question = state.question
        if state.gate_is_due:
            self._queue_for_gate()
        self._answer_if_possible()

    def _ask(self, question: str) -> None:
        if len(question.encode()) > MAX_PROMPT_BYTES:
            message = f"the question is over the limit of {MAX_PROMPT_BYTES} bytes"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "data")
        if question:
            self._waiting_question = question
            self._answer_if_possible()

    async def _add_window(self, visual: Visual) -> None:
        self._windows.append(await self._viewer.prepare(visual))
        self._windows_received += 1
        name = f"window-{self._windows_received}"
        self._stored_windows.append((name, msgspec.msgpack.encode(visual)))

    def _answer_if_possible(self) -> None:
        if self._waiting_question is not None and self._windows:
            question, self._waiting_question = self._waiting_question, None
            self._speak(tuple(self._windows), question, None)

    def _queue_for_gate(self) -> None:
        if len(self._windows) == self._viewer.window_size:
            self._awaiting_gate.put(tuple(self._windows), monotonic())
            if self._gating is None or self._gating.done():
                self._gating = self._session.spawn(self._run_gate())

    async def _run_gate(self) -> None:
        while self._awaiting_gate:
            if self._viewer.waits_its_turn:
                await self._until_free_to_remark()
            windows = self._awaiting_gate.take(monotonic())
            try:
                decision = await self._viewer.gate(windows)
            except Exception:
                # The protocol keeps gate failures from the client, which did not ask for anything.
                log.exception("session %s: the gate failed", self._session.id)
                continue
            if decision.should_respond and decision.event_id not in self._seen_events:
                await self._until_free_to_remark()
                self._remember(decision.event_id)
                self._speak(windows, None, decision)

    async def _until_free_to_remark(self) -> None:
        while self._response is not None and self._response.is_open:
            if self._response_question is None and not self._viewer.waits_its_turn:
                return
            await self._response.ended()

    def _is_speaking(self) -> bool:
        return self._response is not None and self._response.is_open

    def _remember(self, event_id: str | None) -> None:
        if event_id:
            self._seen_events[event_id] = None
            if len(self._seen_events) > _REMEMBERED_EVENTS:
                del self._seen_events[next(iter(self._seen_events))]

    def _speak(
        self, windows: tuple[WindowT, ...], question: str | None, decision: Decision | None
    ) -> None:
        self._session.cancel_responses("replaced")
        self._response = self._session.respond(self._viewer.generate(windows, question, decision))
        self._response_question = question
