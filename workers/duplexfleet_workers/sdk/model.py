"""The seam between the runtime and a model. `docs/models.md` shows how to write one."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import msgspec

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import AnySetup, Input
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.health import StageHealth
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.settings import ModelSettings

# Named parts, so that a store need only write the parts that have changed.
Checkpoint = Mapping[str, bytes]

State = TypeVar("State")


class _Versioned(msgspec.Struct):
    version: int


def read_versioned(part: bytes, state_type: type[State], version: int) -> State:
    """Decode the part of a checkpoint that holds its version, if that is the one given."""
    if (found := msgspec.msgpack.decode(part, type=_Versioned).version) != version:
        raise FleetError(
            Code.MODEL_ERROR, f"this worker cannot read a checkpoint of version {found}"
        )
    return msgspec.msgpack.decode(part, type=state_type)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    id: str
    input_modalities: tuple[str, ...]
    output_modalities: tuple[str, ...]
    description: str = ""
    proactive: bool = False  # It may respond without being asked.
    setup_type: type[AnySetup] | None = None  # What its sessions open with, and so its routes.
    aliases: tuple[str, ...] = ()  # Other names that callers may ask for, each a single word.
    voices: tuple[str, ...] = ()  # For /v1/models.
    default_slots: int = 8
    step_timeout_s: float = 60.0
    max_lag_s: float = 10.0  # A worker that is further behind than this takes no new caller.
    handover_bytes: int = 0  # What `Adapter.paused` adds to a checkpoint, if that is much.


class Adapter(ABC):
    """One session's state in a model. Every method runs on the event loop, and must not block it.

    An exception from `handle` or `finish` fails only that input. One from `run` or `checkpoint`
    ends this session, and no other. So does one from `restore`, unless the last worker still lives.
    """

    output_modalities: tuple[str, ...] | None = None  # Where this session's differ from the spec's.
    setup: AnySetup | None = None  # The settings that hold, which the greeting reports.

    @abstractmethod
    async def handle(self, event: Input) -> None:
        """Take the next input, in order. While this runs, later input waits.

        An exception becomes an `error` event, and the session goes on. When a `Cancel` comes
        here, the responses have been cancelled already: drop whatever would start another.
        """

    async def run(self) -> None:
        """Work that needs no input. It starts after any restore, and the session closes when it
        returns."""
        await asyncio.Future()

    async def finish(self) -> None:
        """No more input will come: start or await what is still due."""

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """The checkpoint for a planned move is taken inside this block.

        Before yielding, an adapter can stop its work and gather state that is too costly for every
        checkpoint. Afterwards the session goes on here, until the next worker is ready. If the spec
        has `handover_bytes`, a drain that is running out of time moves sessions without this.
        """
        yield

    def output_lag_s(self) -> float:
        """How far the output is behind its playback, for a model whose output is played as it
        comes. The runtime itself measures the waits of input and of work for the model's thread."""
        return 0.0

    def checkpoint(self) -> Checkpoint:
        """The logical state, with no caches. It is asked for often, and only changes are stored.

        It may be called at any wait. An input whose `handle` has not returned is handled again
        after a move, so it must not be in the state yet, unless `Session.pieces` tracks it.
        """
        return {}

    async def restore(self, checkpoint: Checkpoint) -> None:
        """Take up the state of another adapter, and return when ready to go on at full speed.
        Called before any input, while that adapter may still be serving the caller."""

    async def close(self) -> None:
        """Release what the session held. Its tasks and responses have stopped by now.

        If they or this method outlast `--close-timeout`, the worker drains and exits.
        """


class Model(ABC):
    """A worker's one model. It owns the weights, and opens one adapter for each session.

    An exception from loading, `warm_up` or `run` ends the worker. One from `open` refuses only that
    session.
    """

    settings_type: ClassVar[type[ModelSettings]] = ModelSettings
    spec: ModelSpec
    stage_health: tuple[StageHealth, ...] = ()  # Set while loading, and kept up to date after.
    # The names of its fast paths that failed their check at warm-up, and so are not used.
    failed_self_checks: Sequence[str] = ()

    def __init__(self, settings: ModelSettings, thread: ModelThread) -> None:
        """Load the weights. This runs on the model's thread, so it may block."""

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        """Raise `SetupError` for whatever can be seen to be wrong without loading anything."""

    def is_overloaded(self) -> bool:
        """While this is true, the worker takes a new session only if it has none.

        The runtime measures lag by itself. This is for what only the model can know.
        """
        return False

    async def run(self) -> None:
        """Work that serves all sessions. It starts before the warm-up, and ends with the worker."""

    async def warm_up(self) -> None:
        """Do the slow first calls. The worker is not advertised until this returns."""

    @abstractmethod
    async def open(self, session: Session) -> Adapter:
        """Raise `FleetError` to turn the session away with a message of your own."""
