"""Playing a model's answers to a caller in real time. No I/O here: the time is passed in."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import Struct, msgpack

from duplexfleet import events
from duplexfleet.conversation import Setup
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Output, TruncateItem
from duplexfleet.media import audio
from duplexfleet_gateway.dialects.playout import (
    FRAME_MS,
    AudioDue,
    Heard,
    PlayoutChanged,
    PlayoutCommand,
    PlayoutEvent,
    PlayoutTerms,
)
from duplexfleet_gateway.session.spare_delay import SpareDelay

CHECKPOINT_VERSION = 1
_STATE_PART, _CHUNK_PART = "playout", "audio-"  # Stored names. A chunk's ends in its number.

# Past this much unplayed audio the worker's output is not read, so an interruption is seen late.
_MAX_QUEUED_S = 300
_MAX_CATCH_UP_S = 0.2  # After a stall of the gateway, no more than this is sent in a burst.
_MAX_ROUND_TRIP_S = 0.6  # An ack that takes longer than this is behind a backlog.
_TIMER_SLACK_S = 0.002  # An event loop's timers count whole milliseconds, and may fire early.

Effect = PlayoutEvent | TruncateItem


class _Chunk(Struct, gc=False):
    """A stored format."""

    number: int
    index: int  # Of its response.
    item_id: str  # It is empty if the conversation does not have the item.
    start_ms: int  # Within that item.
    data: bytes


class _Response(Struct):
    """A stored format: a response that is in progress, or that is still being played."""

    is_aside: bool
    is_open: bool = True
    has_started: bool = False
    is_cleared: bool = False  # Whatever audio it still sends is dropped.
    is_item_dropped: bool = False  # The same, but only until its next item.
    item_id: str = ""  # The item that its audio now belongs to.
    item_ms: int = 0  # How much of that item has been made into chunks.
    remainder: bytes = b""  # Less than a frame, which waits for more.


class _PlayoutState(Struct):
    """A stored format."""

    version: int = CHECKPOINT_VERSION
    responses: dict[int, _Response] = {}
    last_number: int = 0
    speech_interrupts: bool = True


class Playout:
    """Paces a session's audio, knows how much of it has been heard, and cuts it at an interruption.

        worker's audio --> queued --(its time has come)--> sent --(ack, or the clock)--> heard

    It owns all audio that is not yet heard. Each method returns effects, in order: events for the
    dialect, and the truncations that make the worker's history agree with what the caller heard.
    Its owner calls `advance` at `due_at`, and keeps `has_unsent_audio` up to date.

    Audio that is not yet heard is part of the checkpoint, so another gateway goes on from the chunk
    at which the caller stopped hearing.
    """

    def __init__(self, terms: PlayoutTerms) -> None:
        # While the client has yet to take the last chunks, the answer waits. Otherwise it would
        # count as heard, and reach the client in a burst that no interruption could take back.
        self.has_unsent_audio = False
        self._terms = terms
        self._state = _PlayoutState()
        self._frame_bytes = terms.format.rate_hz * FRAME_MS // 1000 * terms.format.frame_bytes
        self._bytes_per_s = self._frame_bytes * 1000 // FRAME_MS
        self._queued: deque[_Chunk] = deque()
        self._queued_bytes = 0
        self._sent: deque[tuple[_Chunk, float]] = deque()  # With when each will count as heard.
        self._plays_until = -math.inf  # When the client runs out of what it has been sent.
        self._stored_numbers: set[int] = set()
        self._spare_delay = None if terms.max_delay_s is None else SpareDelay(terms.format)

    @property
    def has_room(self) -> bool:
        return self._queued_bytes < _MAX_QUEUED_S * self._bytes_per_s

    @property
    def due_at(self) -> float:
        """When `advance` next has something to do. It is infinite while nothing is being played."""
        send_at = self._plays_until - self._terms.lead_s if self._queued else math.inf
        return min(send_at, self._sent[0][1]) if self._sent else send_at

    def on_output(self, event: Output, now: float) -> list[Effect]:
        state, effects = self._state, list[Effect]()
        match event:
            case events.Delta(index, events.Audio(data)) if index in state.responses:
                effects += self._add(index, data, now)
            case events.ResponseStarted(index, summary):
                state.responses[index] = _Response(is_aside=summary is None or summary.is_aside)
            case events.ItemAdded(item, index=int(index)) if index in state.responses:
                self._flush(index, now)
                response = state.responses[index]
                response.item_id = "" if response.is_aside else item.id
                response.item_ms, response.is_item_dropped = 0, False
            case events.ResponseEnded(index) if index in state.responses:
                self._flush(index, now)
                state.responses[index].is_open = False
            case events.SpeechStarted() if state.speech_interrupts:
                # The worker has cancelled what it should. An aside that is yet to speak goes on.
                speaking = {index for index, each in state.responses.items() if each.has_started}
                effects += self._clear(speaking | {chunk.index for chunk in self._unheard()})
            case events.ItemDeleted(item_id) | events.ItemTruncated(item_id):
                self._drop_item(item_id)
            case events.Opened(setup=Setup() as setup) | events.Configured(setup):
                state.speech_interrupts = setup.interrupts_response
        return effects + self.advance(now)

    def on_command(self, command: PlayoutCommand, now: float) -> list[Effect]:
        if not isinstance(command, Heard):
            return self._clear(set(self._state.responses))
        while self._sent and self._sent[0][0].number <= command.number:
            self._sent.popleft()
        return self.advance(now)

    def advance(self, now: float) -> list[Effect]:
        now += _TIMER_SLACK_S
        while self._sent and self._sent[0][1] <= now:
            self._sent.popleft()
        effects = self._end_played_responses()
        if self.has_unsent_audio:
            return effects
        while self._queued and self._plays_until - self._terms.lead_s <= now:
            chunk = self._pop_queued()
            if self._is_client_behind():
                continue
            if not (response := self._state.responses[chunk.index]).has_started:
                response.has_started = True
                effects.append(PlayoutChanged(chunk.index, "started"))
            starts_at = max(self._plays_until, now - _MAX_CATCH_UP_S)
            self._plays_until = starts_at + len(chunk.data) / self._bytes_per_s
            self._sent.append((chunk, self._plays_until + self._terms.ack_timeout_s))
            effects.append(AudioDue(chunk.number, chunk.data))
        return effects

    def _add(self, index: int, data: bytes, now: float) -> list[Effect]:
        response = self._state.responses[index]
        if response.is_cleared or response.is_item_dropped:
            # The worker would take this audio for heard, unless its item is truncated.
            item_id, response.item_id = response.item_id, ""
            return [TruncateItem(item_id, response.item_ms)] if item_id else []
        data = response.remainder + data
        whole_bytes = len(data) - len(data) % self._frame_bytes
        frames, response.remainder = data[:whole_bytes], data[whole_bytes:]
        if self._spare_delay is not None:
            wait_s = max(self._plays_until - now, 0) + self._queued_bytes / self._bytes_per_s
            frames = self._spare_delay.shorten(frames, wait_s, now)
        self._queue(index, frames, now)
        return []

    def _flush(self, index: int, now: float) -> None:
        """The item has no more audio, so its last frame is filled with silence."""
        response = self._state.responses[index]
        if remainder := response.remainder:
            response.remainder = b""
            silence = audio.encode(np.zeros(self._frame_bytes, np.float32), self._terms.format)
            self._queue(index, (remainder + silence)[: self._frame_bytes], now)

    def _queue(self, index: int, frames: bytes, now: float) -> None:
        state, response = self._state, self._state.responses[index]
        if not self._queued:
            self._plays_until = max(self._plays_until, now)
        chunk_bytes = self._frame_bytes * self._terms.max_chunk_ms // FRAME_MS
        for start in range(0, len(frames), chunk_bytes):
            state.last_number += 1
            data = frames[start : start + chunk_bytes]
            self._queued.append(
                _Chunk(state.last_number, index, response.item_id, response.item_ms, data)
            )
            response.item_ms += 1000 * len(data) // self._bytes_per_s
        self._queued_bytes += len(frames)
        max_bytes = (self._terms.max_delay_s or math.inf) * self._bytes_per_s
        if self._queued_bytes > max_bytes:
            # Going down to half makes one audible skip. Trimming to the bound would make many.
            while self._queued_bytes > max_bytes / 2:
                self._pop_queued()

    def _pop_queued(self) -> _Chunk:
        self._queued_bytes -= len(self._queued[0].data)
        return self._queued.popleft()

    def _is_client_behind(self) -> bool:
        """After a stall of the network, the delay would otherwise stay in the client's buffer."""
        if (max_delay_s := self._terms.max_delay_s) is None:
            return False
        sent_s = sum(len(chunk.data) for chunk, _ in self._sent) / self._bytes_per_s
        return sent_s > max_delay_s + _MAX_ROUND_TRIP_S

    def _unheard(self) -> Iterator[_Chunk]:
        return itertools.chain((chunk for chunk, _ in self._sent), self._queued)

    def _end_played_responses(self) -> list[Effect]:
        effects: list[Effect] = []
        for index, response in list(self._state.responses.items()):
            if response.is_open or any(chunk.index == index for chunk in self._unheard()):
                continue
            del self._state.responses[index]
            if response.has_started and not response.is_cleared:
                effects.append(PlayoutChanged(index, "stopped"))
        return effects

    def _clear(self, indexes: set[int]) -> list[Effect]:
        """Silence these responses, which include all that have audio that is not yet heard."""
        effects: list[Effect] = []
        heard_ms: dict[str, int] = {}
        for chunk in self._unheard():
            heard_ms.setdefault(chunk.item_id, chunk.start_ms)
        for index in sorted(indexes):
            response = self._state.responses[index]
            if response.has_started and not response.is_cleared:
                effects.append(PlayoutChanged(index, "cleared"))
            # A model that never stops speaking has one response, which must not be muted for good.
            if self._terms.max_delay_s is None:
                response.is_cleared, response.remainder = True, b""
            else:
                response.has_started = False
            # If the model has fallen behind, the item's text still goes beyond its audio.
            if response.item_ms:
                heard_ms.setdefault(response.item_id, response.item_ms)
                response.item_id = ""
        self._sent.clear()
        self._queued.clear()
        self._queued_bytes, self._plays_until = 0, -math.inf
        effects += [TruncateItem(item_id, ms) for item_id, ms in heard_ms.items() if item_id]
        return effects + self._end_played_responses()

    def _drop_item(self, item_id: str) -> None:
        """The worker no longer has the rest of this item, as after a move. So it is neither played
        nor truncated."""
        self._queued = deque(chunk for chunk in self._queued if chunk.item_id != item_id)
        self._queued_bytes = sum(len(chunk.data) for chunk in self._queued)
        for chunk, _ in self._sent:
            if chunk.item_id == item_id:
                chunk.item_id = ""
        for response in self._state.responses.values():
            if response.item_id == item_id:
                response.item_id, response.remainder, response.is_item_dropped = "", b"", True

    # For a resumable session.

    def take_checkpoint_changes(self) -> dict[str, bytes | None]:
        unheard, stored = {chunk.number: chunk for chunk in self._unheard()}, self._stored_numbers
        changes: dict[str, bytes | None] = {_STATE_PART: msgpack.encode(self._state)}
        changes |= {f"{_CHUNK_PART}{n}": None for n in stored - unheard.keys()}
        changes |= {
            f"{_CHUNK_PART}{n}": msgpack.encode(unheard[n]) for n in unheard.keys() - stored
        }
        self._stored_numbers = set(unheard)
        return changes

    def restore(self, parts: Mapping[str, bytes], now: float) -> None:
        """What the last gateway had sent was lost with its connection, so it is queued again."""
        if (version := msgpack.decode(parts[_STATE_PART])["version"]) != CHECKPOINT_VERSION:
            message = f"this gateway cannot read a playout checkpoint of version {version}"
            raise FleetError(Code.INVALID_SESSION_RESUME, message)
        self._state = msgpack.decode(parts[_STATE_PART], type=_PlayoutState)
        stored = (part for name, part in parts.items() if name.startswith(_CHUNK_PART))
        chunks = (msgpack.decode(part, type=_Chunk) for part in stored)
        self._queued = deque(sorted(chunks, key=lambda chunk: chunk.number))
        self._queued_bytes = sum(len(chunk.data) for chunk in self._queued)
        self._stored_numbers = {chunk.number for chunk in self._queued}
        self._plays_until = now
