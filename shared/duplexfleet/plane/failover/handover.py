"""Passing one side of a session to another process."""

from typing import Any

from duplexfleet.plane.channel.buffers import NumberedEntry
from duplexfleet.plane.channel.checkpoints import CheckpointCommit, generation_of
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.status import ChannelEndedError, Ending
from duplexfleet.plane.failover import scripts
from duplexfleet.plane.failover.scripts import CheckpointLocation, SuccessorSearch
from duplexfleet.plane.redis.connection import PipelinedConnection

_ITEMS_PER_READ = 16


class Handover:
    """The steps of a takeover, for one side of one session. A crash and a drain use the same ones.

    The gateway, or a draining worker, calls `choose_successor`. The successor then calls
    `load_checkpoint`, restores its model, and calls `take_ownership` and `continue_streams`. Until
    `take_ownership` the last worker may go on serving, and a successor that withdraws does no harm.
    A gateway that takes a resumed session over owns its side already, and skips `take_ownership`.

    Any step may raise `RedisUnavailableError`. If the side cannot be had after all, the new owner's
    steps end it with `TAKEOVER_FAILED` and raise `ChannelEndedError`.
    """

    def __init__(self, link: Link, endpoint: Endpoint[Any]) -> None:
        self._link = link
        self._endpoint = endpoint
        self._lease = endpoint.lease

    @property
    def _reads(self) -> PipelinedConnection:
        return self._link.reads.partition(self._lease.session_id)

    @property
    def is_taking_over(self) -> bool:
        """True for a side's next owner, until it has got through `continue_streams`."""
        return self._endpoint.is_taking_over

    async def choose_successor(
        self, only_make_room: bool = False, is_stopping: bool = False
    ) -> SuccessorSearch:
        """With `only_make_room`, nobody is appointed. The session then keeps a slot from new
        callers for a few seconds, and preempts a job if no slot is free. A draining worker counts
        on an overloaded worker's slots only once it `is_stopping`."""
        link = self._link
        # Only a gateway can tell that Redis has lost output, by what it has received itself.
        arrived_seq = self._endpoint.inbox.next_seq - 1 if link.side.name == "gateway" else 0
        return await scripts.choose_successor(
            link.control,
            link.owner,
            self._lease,
            gateway_received_seq=arrived_seq,
            only_make_room=only_make_room,
            is_stopping=is_stopping,
        )

    async def load_checkpoint(self) -> dict[str, bytes]:
        """Return the stored checkpoint's parts. There are none if the side has written nothing.

        In a failover, the session counts from here on as having crashed this worker, until
        `end_probation` is called or the worker withdraws.
        """
        location = await self._locate_checkpoint()
        if location.checkpoint_wrote_seq < 0 and location.wrote_seq > 0:
            raise self._fail()  # Redis has lost the checkpoint.
        names = [name.decode() for name in location.field_names]
        names = [name for name in names if generation_of(name) <= location.generation]
        key = self._reads.keys(f"{self._link.side.name}_checkpoint", self._lease.session_id)
        values = []
        for start in range(0, len(names), _ITEMS_PER_READ):
            batch = names[start : start + _ITEMS_PER_READ]
            values += await self._reads.command("HMGET", key, *batch)
        if None in values:
            raise self._fail()  # The last owner is alive, and has committed a newer checkpoint.
        commit = CheckpointCommit(
            location.generation, location.checkpoint_read_seq, max(location.checkpoint_wrote_seq, 0)
        )
        checkpoints = self._endpoint.writer.checkpoints
        checkpoints.adopt(commit, dict(zip(names, values, strict=True)))
        return dict(checkpoints.parts)

    async def take_ownership(self, only_if_worker_lost: bool = False) -> None:
        """Raise the fence, so that Redis refuses the last worker's writes from now on."""
        if not await scripts.take_ownership(
            self._link.control,
            self._link.owner,
            self._lease,
            generation=self._endpoint.writer.checkpoints.stored.generation,
            only_if_worker_lost=only_if_worker_lost,
        ):
            raise self._fail()

    async def continue_streams(self) -> list[bytes]:
        """Read on from the checkpoint's position, and write on after the last owner's last entry.

        Return the entries that the last owner wrote after the checkpoint. The peer has them or will
        get them, so the caller must not produce them again.
        """
        # The streams are located again, because the last owner could write until it was fenced out.
        location, endpoint = await self._locate_checkpoint(), self._endpoint
        checkpoint = endpoint.writer.checkpoints.stored
        # What the peer has not read is loaded too: if Redis loses it, we must write it again.
        needed_after_seq = min(location.peer_done_seq, checkpoint.wrote_seq)
        entries = await self._read_own_stream(needed_after_seq, location.wrote_seq)
        after_checkpoint = [entry for seq, entry in entries if seq > checkpoint.wrote_seq]
        if len(after_checkpoint) != location.wrote_seq - checkpoint.wrote_seq:
            raise self._fail()
        endpoint.writer.outbox.adopt(entries, location.wrote_seq)
        endpoint.inbox.start_after(checkpoint.read_seq)
        self._link.start_streams(endpoint)
        endpoint.on_peer_wrote(location.peer_wrote_seq)
        return after_checkpoint

    async def end_probation(self) -> None:
        await scripts.end_probation(self._link.control, self._link.owner, self._lease)

    async def _locate_checkpoint(self) -> CheckpointLocation:
        link = self._link
        location = await scripts.locate_checkpoint(link.control, link.owner, self._lease)
        if location is None:
            raise self._fail()
        return location

    async def _read_own_stream(self, after_seq: int, last_seq: int) -> list[NumberedEntry]:
        """Return the unbroken run of entries that ends with `last_seq`."""
        key = self._reads.keys(self._link.side.writes, self._lease.session_id)
        entries: list[NumberedEntry] = []
        while after_seq < last_seq:
            span = after_seq + 1, "+", "COUNT", _ITEMS_PER_READ
            if not (found := await self._reads.command("XRANGE", key, *span)):
                raise self._fail()
            for entry_id, (_, entry) in found:
                seq = int(entry_id.partition(b"-")[0])
                if seq != after_seq + 1:
                    entries.clear()  # The peer has read on meanwhile, and trimmed the stream.
                entries.append((seq, entry))
                after_seq = seq
        return entries

    def _fail(self) -> ChannelEndedError:
        self._endpoint.status.end(Ending.TAKEOVER_FAILED)
        return ChannelEndedError(Ending.TAKEOVER_FAILED)
