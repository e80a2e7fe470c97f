"""The seam between the coordinator and one way of steering."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from duplexfleet.video import VideoSetup

Command = TypeVar("Command")
State = TypeVar("State")


class Arrival(Struct, Generic[Command], frozen=True):
    """One modality's part of an accepted interaction."""

    event_id: str
    at_s: float
    transition_chunks: int | None
    command: Command


@dataclass(frozen=True)
class Boundary:
    """The chunk that is about to be generated. Times are on the session's clock."""

    media_frames: int
    latent_frames: int
    fps: float
    previous_at_s: float | None


@dataclass(frozen=True)
class Advance(Generic[State]):
    """One modality's way through one chunk. The pipeline gets `condition`."""

    state: State
    condition: Any
    started: Sequence[str] = ()
    active: Sequence[str] = ()
    completed: Sequence[str] = ()


class Handler(ABC, Generic[Command, State]):
    """Serves all of a pipeline's sessions, so it holds nothing of any.

    Commands and states are immutable values of the types named here, which msgspec must be able
    to store. That is what makes an event all or nothing, and a checkpoint exact.
    """

    payload_type: ClassVar[Any]  # The client's JSON is checked against it.
    command_type: ClassVar[Any]
    state_type: ClassVar[Any]

    is_lazy: ClassVar[bool] = False  # It has no state, and gives no condition, until it is used.
    last_wins: ClassVar[bool] = False  # Of a chunk's arrivals, only the last is kept.
    uses_model: ClassVar[bool] = False  # `start` and `prepare` run on the model's thread.

    @abstractmethod
    def start(self, setup: VideoSetup) -> State:
        """The state before any command."""

    @abstractmethod
    def prepare(self, payload: Any) -> Command:
        """Do all that can fail. Raise `FleetError` to refuse the whole event."""

    @abstractmethod
    def advance(
        self, state: State, arrivals: Sequence[Arrival[Command]], boundary: Boundary
    ) -> Advance[State]:
        """Apply what has arrived since the last boundary, oldest first, and move on one chunk."""
