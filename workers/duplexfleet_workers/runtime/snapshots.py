"""A session's checkpoint: the runtime's parts and, under a prefix, the adapter's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import msgspec

from duplexfleet.events import Open
from duplexfleet_workers.runtime.seam import Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import SessionState

VERSION = 1

_ADAPTER = "model/"


class LoopState(msgspec.Struct, frozen=True):
    version: int
    session: SessionState
    cancels_answered: int


def parts_of(opening: bytes, state: LoopState, adapter: Checkpoint) -> dict[str, bytes]:
    parts = {_ADAPTER + name: bytes(part) for name, part in adapter.items()}
    return parts | {"opening": opening, "loop": msgspec.msgpack.encode(state)}


@dataclass(frozen=True)
class Stored:
    opening: Open
    state: LoopState
    adapter: Checkpoint

    @classmethod
    def of(cls, parts: Mapping[str, bytes]) -> Self:
        state = read_versioned(parts["loop"], LoopState, VERSION)
        own = {n.removeprefix(_ADAPTER): p for n, p in parts.items() if n.startswith(_ADAPTER)}
        return cls(msgspec.msgpack.decode(parts["opening"], type=Open), state, own)
