"""Calls that can be reached by their session's id, from any gateway."""

import asyncio
import contextlib
import functools
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.status import SideStatus
from duplexfleet.plane.redis.connection import RedisUnavailableError
from duplexfleet.plane.redis.keys import PARTITION_CHARS
from duplexfleet.plane.sideband import scripts
from duplexfleet.plane.sideband.channel import RETRY_PAUSE_S, SidebandChannel, SidebandEndedError
from duplexfleet.plane.tenants.credentials import Caller
from duplexfleet.process.tasks import Spawner, running, wait_up_to

MAX_SIDEBANDS = 8

_SESSION_ID = re.compile("[0-9a-f]{32}")
# Pub/sub announces a sideband or a hang-up at once. This only covers a message that was lost.
_RENEW_S = 5.0
_CLOSE_TIMEOUT_S = 2.0  # The session keeps its slot meanwhile, so this is short.

ServeSideband = Callable[[SidebandChannel], Awaitable[None]]
OnHangUp = Callable[[], Awaitable[None]]


def call_not_found() -> FleetError:
    """The words are the same whatever the cause, so they tell nothing of other tenants' calls."""
    return FleetError(Code.CALL_NOT_FOUND, "there is no call in progress with this id", "call_id")


class CallControl:
    """The call's gateway uses `host`, and any gateway `attach` and `hang_up`.

    Those two take a `Caller` that has an API key, is the operator, or is anyone on an open fleet.
    All three raise a `FleetError` at the start, or not at all.
    """

    def __init__(self, link: Link, outage_timeout_s: float) -> None:
        self._link = link
        self._outage_timeout_s = outage_timeout_s

    @contextlib.asynccontextmanager
    async def host(
        self, session_id: str, status: SideStatus, serve: ServeSideband, on_hang_up: OnHangUp
    ) -> AsyncIterator[None]:
        """Keep a session reachable while the block runs, with a task of `serve` for each sideband.

        When the block ends, the sidebands are closed with the error in `status`, if it has one.
        """
        link, tasks, is_due = self._link, Spawner(), asyncio.Event()
        served: set[str] = set()

        async def serve_sideband(sideband_id: str) -> None:
            end = scripts.End(session_id, sideband_id, "call")
            try:
                async with self._channel(end).open(_CLOSE_TIMEOUT_S) as channel:
                    try:
                        with contextlib.suppress(SidebandEndedError):
                            await serve(channel)
                    finally:
                        channel.closing_error = channel.closing_error or status.error
            finally:
                served.discard(sideband_id)

        async def watch(report: scripts.CallReport) -> None:
            listed: set[str] = set()  # One that has been served may stay listed for a while.
            while not report.is_hung_up:
                for sideband_id in report.sideband_ids - listed - served:
                    served.add(sideband_id)
                    tasks.spawn(functools.partial(serve_sideband, sideband_id))
                listed = report.sideband_ids
                await wait_up_to(is_due, _RENEW_S)
                is_due.clear()
                try:
                    report = await scripts.renew_call(link.admissions, session_id)
                except RedisUnavailableError as error:
                    if not error.is_about_data:
                        await asyncio.sleep(RETRY_PAUSE_S)
                        is_due.set()
            await on_hang_up()

        with link.watch(session_id, scripts.CALL_TOPIC, is_due):
            try:
                first_report = await scripts.renew_call(link.admissions, session_id)
                async with running(tasks.run(), watch(first_report)):
                    yield
            finally:
                with contextlib.suppress(RedisUnavailableError):  # The keys then expire.
                    await scripts.close_call(link.admissions, session_id, status.error)

    @contextlib.asynccontextmanager
    async def attach(self, session_id: str, caller: Caller) -> AsyncIterator[SidebandChannel]:
        """Be one of the call's sidebands while the block runs."""
        _check_id(session_id)
        sideband_id = session_id[:PARTITION_CHARS] + secrets.token_hex(16)[PARTITION_CHARS:]
        end = scripts.End(session_id, sideband_id, "socket")
        channel = self._channel(end)
        outcome = await scripts.attach_sideband(
            self._link.admissions,
            end,
            caller,
            process_id=self._link.owner.process_id,
            lease_ms=channel.lease_ms,
            max_sidebands=MAX_SIDEBANDS,
        )
        if outcome is scripts.Attachment.NO_CALL:
            raise call_not_found()
        if outcome is scripts.Attachment.FULL:
            message = f"this call has {MAX_SIDEBANDS} sidebands already, which is the limit"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "call_id")
        # A client may send a tool's result and close at once, so that is worth a whole outage.
        async with channel.open(self._outage_timeout_s):
            yield channel

    async def hang_up(self, session_id: str, caller: Caller) -> None:
        """Return once Redis has the request. The call ends a moment later."""
        _check_id(session_id)
        if not await scripts.hang_up(self._link.admissions, session_id, caller):
            raise call_not_found()

    def _channel(self, end: scripts.End) -> SidebandChannel:
        return SidebandChannel(self._link, end, self._outage_timeout_s)


def _check_id(session_id: str) -> None:
    """A client's text becomes part of a key only if it has the form of an id."""
    if not _SESSION_ID.fullmatch(session_id):
        raise call_not_found()
