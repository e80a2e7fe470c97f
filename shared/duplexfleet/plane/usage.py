"""What sessions use: counted by the worker that serves them, and added up in Redis."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from itertools import islice

import msgspec

from duplexfleet.metering import Used
from duplexfleet.plane import scripts
from duplexfleet.plane.leases import Lease
from duplexfleet.plane.pipe import Pipe, RedisUnavailableError, as_fields
from duplexfleet.tasks import wait_up_to

_REPORT_S = 2.0  # As much is lost with a worker that dies.
_ROWS_PER_REPORT = 128

_Take = Callable[[], dict[str, int]]


class Ledger:
    """A worker's reports. One that Redis has not confirmed is repeated, and counts once."""

    def __init__(self, pipe: Pipe, process_id: str) -> None:
        self._pipe = pipe
        self._process_id = process_id
        self._open: dict[_Take, Lease] = {}
        self._rows: list[bytes] = []
        self._unconfirmed_rows = 0  # The first few of `_rows`.
        self._number = 1
        self._is_due = asyncio.Event()

    @contextlib.contextmanager
    def counting(self, lease: Lease, take: _Take) -> Iterator[None]:
        """`take` returns what has been used since it was last called."""
        self._open[take] = lease
        try:
            yield
        finally:
            self._note(self._open.pop(take), take())
            self._is_due.set()

    async def run(self) -> None:
        while True:
            await wait_up_to(self._is_due, _REPORT_S)
            self._is_due.clear()
            if not self._unconfirmed_rows:  # During an outage, counts gather in their sessions.
                for take, lease in self._open.items():
                    self._note(lease, take())
            await self.report()

    async def report(self) -> None:
        """Not beside `run`."""
        with contextlib.suppress(RedisUnavailableError):
            while self._rows:
                count = self._unconfirmed_rows or min(len(self._rows), _ROWS_PER_REPORT)
                self._unconfirmed_rows = count
                rows = islice(self._rows, count)
                await self._pipe.script(scripts.METER, self._process_id, self._number, *rows)
                del self._rows[:count]
                self._unconfirmed_rows, self._number = 0, self._number + 1

    def _note(self, lease: Lease, counts: dict[str, int]) -> None:
        if counts:
            self._rows.append(msgspec.json.encode((lease.session, lease.tenant, counts)))


async def usage_of(pipe: Pipe, tenant: str) -> Used:
    stored = await pipe.command("HGETALL", pipe.keys("usage", tenant))
    return msgspec.convert(as_fields(stored), Used, strict=False)
