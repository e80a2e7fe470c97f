"""A session with no socket, for a job or a replay. The process plays the gateway's part."""

import contextlib
from collections.abc import AsyncIterator
from typing import Self

from duplexfleet.envelope import EnvelopeError
from duplexfleet.errors import FleetError
from duplexfleet.events import AnySetup, Closed, Error, Input, Open, Output
from duplexfleet.plane.admission import Request, admit
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.handover import Handover
from duplexfleet.plane.leases import ChannelEndedError, Ending
from duplexfleet.plane.link import Link
from duplexfleet.plane.recovery import ENDINGS, recover
from duplexfleet.tasks import first_of, running

_RECOVERY_TIMEOUT_S = 30.0


class Call:
    """Iterate over it for the worker's events, `Opened` first, until the worker closes it.

    A session that ends with an error raises it there, as a `FleetError`. Send and read in separate
    tasks: each direction waits for the other side to keep up. Silence has no deadline here.
    """

    def __init__(self, channel: Channel[Input, Output]) -> None:
        self.session = channel.lease.session
        self._channel = channel

    async def send(self, event: Input) -> None:
        """Once the session has ended, the event is discarded."""
        await self._channel.room()
        self._channel.post(event)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        channel = self._channel
        while True:
            try:
                event = await channel.receive()
            except EnvelopeError:  # From a newer worker.
                continue
            except ChannelEndedError as ended:
                event = Closed(channel.outcome or ENDINGS[ended.ending])
            if not isinstance(event, Closed):
                return event
            channel.report()
            channel.outcome = error = event.error
            if error is None:
                raise StopAsyncIteration
            raise FleetError(error.code, error.message, error.field)


@contextlib.asynccontextmanager
async def open_call(
    link: Link[Input, Output], request: Request, setup: AnySetup | None = None
) -> AsyncIterator[Call]:
    """`link` has the `GATEWAY_SIDE`. A refusal is raised as a `FleetError`."""
    async with link.attach(await admit(link, request)) as channel:

        async def watch() -> None:
            recovery = recover(channel, Handover(link, channel), _RECOVERY_TIMEOUT_S)
            error: Error = await first_of(recovery, channel.dismissal())
            channel.outcome = error
            channel.end(Ending.PEER_LEFT)

        channel.post(Open(request.session_id, setup))
        async with running(watch()):
            yield Call(channel)
