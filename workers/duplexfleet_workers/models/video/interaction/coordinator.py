"""One session's interactions: accepted whole or not at all, and applied at chunk boundaries.

An event goes through `plan`, `Plan.prepare` and `accept`, of which only the last changes anything
and only the others can fail. A chunk goes through `begin_chunk` and `end_chunk`. Every time is
passed in, so the same events and times give the same conditions anywhere.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

import msgspec
from msgspec import Struct, structs

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.events import Interact
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.interaction.handler import (
    Arrival,
    Boundary,
    Command,
    Handler,
    State,
)

PROMPT = "prompt"
MAX_WAITING = 256  # Of one modality, for one chunk.
REMEMBERED_IDS = 4096

Handlers = Mapping[str, Handler[Any, Any]]


class _Track(Struct, Generic[Command, State], frozen=True):
    state: State  # After the last chunk that has ended.
    taken: tuple[Arrival[Command], ...] = ()  # By the chunk in progress.
    waiting: tuple[Arrival[Command], ...] = ()
    is_new: bool = False  # It was started after the chunk in progress was begun.


class _Timeline(Struct, frozen=True):
    chunks_done: int = 0
    previous_at_s: float | None = None
    boundary_at_s: float | None = None  # Of the chunk in progress.


@dataclass(frozen=True)
class Cue:
    """All that steers one chunk."""

    index: int
    boundary_at_s: float
    conditions: Mapping[str, Any]
    started: tuple[str, ...]
    active: tuple[str, ...]
    completed: tuple[str, ...]
    states: Mapping[str, Any]


@dataclass(frozen=True)
class Prepared:
    event: Interact
    commands: Mapping[str, Any]
    first_states: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """An event that is well formed. `prepare` shares nothing, so any thread may call it."""

    event: Interact
    payloads: Mapping[str, Any]
    unstarted: tuple[str, ...]
    handlers: Handlers
    setup: VideoSetup

    @property
    def uses_model(self) -> bool:
        return any(self.handlers[name].uses_model for name in (*self.payloads, *self.unstarted))

    def prepare(self) -> Prepared:
        commands = {}
        # The cheap parts first: one of them may yet refuse the event.
        for modality in sorted(self.payloads, key=lambda name: self.handlers[name].uses_model):
            try:
                commands[modality] = self.handlers[modality].prepare(self.payloads[modality])
            except FleetError as error:
                error.field = _field(modality, f".{error.field}" if error.field else "")
                raise
        states = {name: self.handlers[name].start(self.setup) for name in self.unstarted}
        return Prepared(self.event, commands, states)


class Coordinator:
    def __init__(self, pipeline_id: str, handlers: Handlers, setup: VideoSetup) -> None:
        """This starts the handlers that are not lazy, so it belongs on the model's thread."""
        self._pipeline_id = pipeline_id
        self._handlers = dict(sorted(handlers.items(), key=lambda entry: entry[0] != PROMPT))
        self._setup = setup
        self._timeline = _Timeline()
        self._ids: dict[str, None] = {}  # Oldest first.
        self._tracks: dict[str, _Track[Any, Any]] = {
            modality: _Track(handler.start(setup))
            for modality, handler in handlers.items()
            if not handler.is_lazy
        }

    def plan(self, event: Interact) -> Plan:
        if event.event_id in self._ids:
            message = f"event_id {excerpt(event.event_id)} has been used in this session"
            raise FleetError(Code.EVENT_ID_CONFLICT, message, "interaction.event_id")
        if not event.parts_json:
            message = "an interaction needs a prompt or multi_modal_data"
            raise FleetError(Code.INVALID_EVENT, message, "interaction.event")
        payloads = {name: self._check(name, part) for name, part in event.parts_json.items()}
        unstarted = tuple(modality for modality in payloads if modality not in self._tracks)
        return Plan(event, payloads, unstarted, self._handlers, self._setup)

    def accept(self, prepared: Prepared, arrived_at_s: float) -> int:
        """Queue the event that was planned last, and return the chunk that it will start in."""
        event = prepared.event
        self._tracks |= {
            name: _Track(state, is_new=True) for name, state in prepared.first_states.items()
        }
        for modality, command in prepared.commands.items():
            track = self._tracks[modality]
            arrival = Arrival(event.event_id, arrived_at_s, event.transition_chunks, command)
            earlier = () if self._handlers[modality].last_wins else track.waiting
            self._tracks[modality] = structs.replace(track, waiting=(*earlier, arrival))
        self._ids[event.event_id] = None
        if len(self._ids) > REMEMBERED_IDS:
            del self._ids[next(iter(self._ids))]
        return self._timeline.chunks_done + (self._timeline.boundary_at_s is not None)

    def begin_chunk(self, now_s: float, media_frames: int, latent_frames: int, fps: float) -> Cue:
        """A chunk that was begun before a checkpoint, and not ended, is begun as it was then."""
        if (at_s := self._timeline.boundary_at_s) is None:
            at_s = now_s
            self._timeline = structs.replace(self._timeline, boundary_at_s=now_s)
            self._tracks = {name: _Track(t.state, t.waiting) for name, t in self._tracks.items()}
        boundary = Boundary(media_frames, latent_frames, fps, self._timeline.previous_at_s)
        advances = {
            modality: handler.advance(track.state, track.taken, boundary)
            for modality, handler in self._handlers.items()
            if (track := self._tracks.get(modality)) and not track.is_new
        }
        return Cue(
            self._timeline.chunks_done,
            at_s,
            conditions={modality: advance.condition for modality, advance in advances.items()},
            started=_merged(advance.started for advance in advances.values()),
            active=_merged(advance.active for advance in advances.values()),
            completed=_merged(advance.completed for advance in advances.values()),
            states={modality: advance.state for modality, advance in advances.items()},
        )

    def end_chunk(self, cue: Cue) -> None:
        self._timeline = _Timeline(cue.index + 1, cue.boundary_at_s)
        for modality, state in cue.states.items():
            self._tracks[modality] = _Track(state, (), self._tracks[modality].waiting)

    def checkpoint(self) -> dict[str, bytes]:
        parts = {"timeline": self._timeline, "event_ids": list(self._ids)}
        tracks = {f"track:{modality}": track for modality, track in self._tracks.items()}
        return {name: msgspec.msgpack.encode(part) for name, part in (parts | tracks).items()}

    def restore(self, parts: Mapping[str, bytes]) -> None:
        decode = msgspec.msgpack.decode
        self._timeline = decode(parts["timeline"], type=_Timeline)
        self._ids = dict.fromkeys(decode(parts["event_ids"], type=list[str]))
        track_of: Any = _Track
        for modality, handler in self._handlers.items():
            if stored := parts.get(f"track:{modality}"):
                track_type = track_of[handler.command_type, handler.state_type]
                self._tracks[modality] = decode(stored, type=track_type)

    def _check(self, modality: str, part_json: bytes) -> Any:
        field = _field(excerpt(modality))
        if (handler := self._handlers.get(modality)) is None:
            message = (
                f"{self._pipeline_id} cannot be steered by {excerpt(modality)}; "
                f"it takes: {', '.join(self._handlers) or 'nothing'}"
            )
            raise FleetError(Code.UNSUPPORTED_MODALITY, message, field)
        if (track := self._tracks.get(modality)) and len(track.waiting) >= MAX_WAITING:
            message = f"over the limit of {MAX_WAITING} {modality} events for one chunk"
            raise FleetError(Code.LIMIT_EXCEEDED, message, field)
        try:
            return msgspec.json.decode(part_json, type=handler.payload_type)
        except msgspec.DecodeError as error:
            complaint, _, path = str(error).partition(" - at `$")
            field += path.removesuffix("`")
            message = f"{field}: {excerpt(complaint, 200)}"
            raise FleetError(Code.INVALID_EVENT, message, field) from None


def _field(modality: str, path: str = "") -> str:
    folder = "" if modality == PROMPT else "multi_modal_data."
    return f"interaction.event.{folder}{modality}{path}"


def _merged(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(event_id for ids in lists for event_id in ids))
