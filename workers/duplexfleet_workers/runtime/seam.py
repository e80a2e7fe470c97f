"""The seam between the runtime and a model. `docs/models.md` shows how to write one."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import msgspec

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import AnySetup, Input
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings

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


class Adapter(ABC):
    """One session's state. Every method runs on the event loop, and must not block it."""

    output_modalities: tuple[str, ...] | None = None  # Where this session's differ from the spec's.
    setup: AnySetup | None = None  # The settings that hold, which the greeting reports.

    @abstractmethod
    async def handle(self, event: Input) -> None:
        """Take the next input, in order. While this runs, later input waits.

        An exception becomes an `error` event, and the session goes on. When a `Cancel` comes
        here, the responses have been cancelled already: drop whatever would start another.
        """

    async def run(self) -> None:
        """Work that needs no input. It starts after any restore. Its end is the session's."""
        await asyncio.Future()

    async def finish(self) -> None:
        """No more input will come: start or await what is still due."""

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """The checkpoint of a planned move is taken inside this block: gather what makes it exact.
        Afterwards the session goes on here, until the next worker is ready."""
        yield

    def checkpoint(self) -> Checkpoint:
        """The logical state, with no caches. It is asked for often, and only changes are stored.

        It may be called at any wait. An input whose `handle` has not returned is handed over
        again after a move, so it must not be in the state yet: but see `Session.pieces`.
        """
        return {}

    async def restore(self, checkpoint: Checkpoint) -> None:
        """Take up the state of another adapter, and return when ready to go on at full speed.
        Called before any input, while that adapter may still be serving the caller."""

    async def close(self) -> None:
        """Release what the session held. Its tasks and responses have stopped by now."""


class Model(ABC):
    """Loaded once per worker. It opens one adapter per session."""

    settings_type: ClassVar[type[ModelSettings]] = ModelSettings
    spec: ModelSpec

    def __init__(self, settings: ModelSettings, thread: ModelThread) -> None:
        """Load the weights. This runs on the model's thread, so it may block."""

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        """Raise `SetupError` for whatever can be seen to be wrong without loading anything."""

    def is_overloaded(self) -> bool:
        """While it is, the worker takes a session only if it has none."""
        return False

    async def run(self) -> None:
        """Work that serves all sessions. It starts before the warm-up, and ends with the worker."""

    async def warm_up(self) -> None:
        """Do the slow first calls. The worker is not advertised until this returns."""

    @abstractmethod
    async def open(self, session: Session) -> Adapter:
        """Raise `FleetError` to turn the session away with a message of your own."""
