"""What the runtime does with a model's failed self-checks, and with the size of its handovers."""

import asyncio
import contextlib
import dataclasses
import signal

import httpx

from duplexfleet_workers.api import Model
from duplexfleet_workers.models.echo.model import EchoAdapter, EchoModel
from tests.support.counting import counting
from tests.support.processes import PLAIN_HTTP


class OwnEcho(EchoModel):
    check = Model.check  # The built-in one refuses any --adapter.


class Unproven(OwnEcho):
    failed_self_checks = ("attention kernel", "tick graphs")


class CountedAdapter(EchoAdapter):
    """A handover lasts from the pause until the session has left its first worker."""

    handing_over, most = set(), 0

    @contextlib.asynccontextmanager
    async def paused(self):
        self.handing_over.add(self)
        CountedAdapter.most = max(self.most, len(self.handing_over))
        yield

    async def restore(self, checkpoint):
        await super().restore(checkpoint)
        self.handing_over.pop()


class Large(OwnEcho):
    spec = dataclasses.replace(EchoModel.spec, handover_bytes=1000)

    async def open(self, session):
        return CountedAdapter(session)


def test_failed_self_checks_show_in_doctor_and_the_metrics(fleet):
    worker = fleet.worker("unproven", "--adapter", f"{__name__}:Unproven", "--metrics-port", 0)
    url = worker.wait_for_line(r"metrics on (http://\S+)")[1]
    metrics = httpx.get(f"{url}/metrics", **PLAIN_HTTP).text
    assert 'duplexfleet_worker_failed_self_checks{kind="unproven"} 2.0' in metrics
    assert "in place of: attention kernel, tick graphs" in fleet.command("doctor").stdout


async def test_a_drain_hands_over_only_as_many_at_a_time_as_its_bytes_allow(fleet):
    flags = "large", "--adapter", f"{__name__}:Large", "--max-handover-bytes", 2500
    first, gateway = fleet.worker(*flags), fleet.gateway()
    async with contextlib.AsyncExitStack() as calls:
        for _ in range(6):
            await calls.enter_async_context(counting(gateway))
        await asyncio.to_thread(fleet.worker, *flags)
        first.signal(signal.SIGTERM)
        assert await asyncio.to_thread(first.wait) == 0
    assert (CountedAdapter.most, CountedAdapter.handing_over) == (2, set())
