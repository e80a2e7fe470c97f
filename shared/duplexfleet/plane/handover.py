"""Passing one side of a session to another process: naming an heir, and what the heir reads."""

import enum
from dataclasses import dataclass
from typing import Any

from duplexfleet.plane import scripts
from duplexfleet.plane.buffers import Numbered
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.checkpoints import Commit, generation_of
from duplexfleet.plane.leases import ChannelEndedError, Ending
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import Argument

_SLICES_PER_READ = 16


class Placing(enum.StrEnum):
    PLACED = enum.auto()
    UNDER_WAY = enum.auto()  # There is a worker or an heir, or will be once a trial has ended.
    NO_SLOT = enum.auto()
    UNKNOWN = enum.auto()  # Redis has lost the checkpoint, and only its worker has a copy.
    GUILTY = enum.auto()  # The session kills its workers.


@dataclass(frozen=True)
class _Head:
    generation: int
    cursor: int
    saved_seq: int  # Negative if there is no checkpoint.
    wrote_seq: int
    peer_read_seq: int
    peer_wrote_seq: int
    fields: list[bytes]


class Handover:
    """What an heir calls raises `ChannelEndedError` if the side cannot be had after all."""

    def __init__(self, link: Link[Any, Any], channel: Channel[Any, Any]) -> None:
        self._link = link
        self._channel = channel
        self._holder: tuple[Argument, ...] = (
            link.process_id,
            channel.lease.session,
            channel.lease.fence,
        )

    async def name_heir(self, is_dry_run: bool = False) -> Placing:
        side = self._link.side.name
        received = self._channel.inbox.next_seq - 1 if side == "gateway" else 0
        args = side, *self._holder, received, int(is_dry_run)
        return Placing((await self._link.control.script(scripts.PLACE, *args)).decode())

    async def load(self) -> dict[str, bytes]:
        """The stored checkpoint's parts. There are none if the side has done nothing yet."""
        head = await self._head()
        if head.saved_seq < 0 < head.wrote_seq:
            raise self._lost()
        names = [name.decode() for name in head.fields]
        names = [name for name in names if generation_of(name) <= head.generation]
        key = self._link.keys(f"{self._link.side.name}_checkpoint", self._channel.lease.session)
        values = []
        for start in range(0, len(names), _SLICES_PER_READ):
            some = names[start : start + _SLICES_PER_READ]
            values += await self._link.reads.command("HMGET", key, *some)
        if None in values:  # Its holder lives, and has replaced it.
            raise self._lost()
        checkpoints = self._channel.writer.checkpoints
        commit = Commit(head.generation, head.cursor, max(head.saved_seq, 0))
        checkpoints.adopt(commit, dict(zip(names, values, strict=True)))
        return dict(checkpoints.parts)

    async def succeed(self, only_if_lost: bool = False) -> None:
        """Fence the last worker out. Call it after `load`."""
        generation = self._channel.writer.checkpoints.stored.generation
        args = *self._holder, generation, int(only_if_lost)
        if not await self._link.control.script(scripts.SUCCEED, *args):
            raise self._lost()

    async def take_up(self) -> list[bytes]:
        """Go on from the checkpoint, and return the entries that were written after it."""
        head, channel = await self._head(), self._channel
        saved = channel.writer.checkpoints.stored
        entries = await self._written(min(head.peer_read_seq, saved.wrote_seq), head.wrote_seq)
        tail = [entry for seq, entry in entries if seq > saved.wrote_seq]
        if len(tail) != head.wrote_seq - saved.wrote_seq:
            raise self._lost()
        channel.outbox.adopt(entries, head.wrote_seq)
        channel.inbox.start_after(saved.read_seq)
        channel.own()
        channel.peer_wrote(head.peer_wrote_seq)
        return tail

    async def acquit(self) -> None:
        await self._link.control.script(scripts.ACQUIT, *self._holder)

    async def _head(self) -> _Head:
        args = self._link.side.name, *self._holder
        if not (reply := await self._link.control.script(scripts.INHERIT, *args)):
            raise self._lost()
        return _Head(*reply)

    async def _written(self, after_seq: int, last_seq: int) -> list[Numbered]:
        key = self._link.keys(self._link.side.writes, self._channel.lease.session)
        entries: list[Numbered] = []
        while after_seq < last_seq:
            span = after_seq + 1, "+", "COUNT", _SLICES_PER_READ
            if not (found := await self._link.reads.command("XRANGE", key, *span)):
                raise self._lost()
            for entry_id, (_, entry) in found:
                if (seq := int(entry_id.partition(b"-")[0])) != after_seq + 1:
                    entries.clear()  # The peer has read on, and trimmed the stream.
                entries.append((after_seq := seq, entry))
        return entries

    def _lost(self) -> ChannelEndedError:
        self._channel.end(Ending.LEASE_LOST)
        return ChannelEndedError(Ending.LEASE_LOST)
