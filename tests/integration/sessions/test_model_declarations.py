"""What the runtime does with a model's failed self-checks, and with the size of its handovers."""

import asyncio
import contextlib
import dataclasses
import signal
import threading

import httpx

from duplexfleet_workers.api import Model
from duplexfleet_workers.models.echo.model import EchoAdapter, EchoModel
from duplexfleet_workers.runtime import worker as runtime
from tests.support.counting import counting
from tests.support.processes import PLAIN_HTTP
from tests.support.waiting import eventually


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


class SlowToRestore(EchoAdapter):
    """Its pause adds a part to the checkpoint, whose restore lasts until it is `released`."""

    released, restores = threading.Event(), []
    _is_paused = False

    @contextlib.asynccontextmanager
    async def paused(self):
        self._is_paused = True
        yield
        self._is_paused = False

    def checkpoint(self):
        return dict(super().checkpoint()) | ({"large": b"x"} if self._is_paused else {})

    async def restore(self, checkpoint):
        self.restores.append("large" if "large" in checkpoint else "ordinary")
        while "large" in checkpoint and not self.released.is_set():
            await asyncio.sleep(0.01)
        await super().restore(checkpoint)


class Slow(Large):
    async def open(self, session):
        return SlowToRestore(session)


@contextlib.asynccontextmanager
async def slow_drain(fleet, drain_timeout_s):
    """Four calls, of which one moves at a time. None may lose or repeat a word, or be ended."""
    SlowToRestore.released.clear()
    SlowToRestore.restores.clear()
    flags = "slow", "--adapter", f"{__name__}:Slow", "--max-handover-bytes", 1000
    first, gateway = fleet.worker(*flags, "--drain-timeout", drain_timeout_s), fleet.gateway()
    async with contextlib.AsyncExitStack() as calls:
        for _ in range(4):
            await calls.enter_async_context(counting(gateway))
        await asyncio.to_thread(fleet.worker, *flags)
        calls.callback(SlowToRestore.released.set)
        first.signal(signal.SIGTERM)
        yield first


def test_failed_self_checks_show_in_doctor_and_the_metrics(fleet):
    worker = fleet.worker("unproven", "--adapter", f"{__name__}:Unproven", "--metrics-port", 0)
    url = worker.wait_for_line(r"metrics on (http://\S+)")[1]
    metrics = httpx.get(f"{url}/metrics", **PLAIN_HTTP).text
    assert 'duplexfleet_worker_failed_self_checks{kind="unproven"} 2.0' in metrics
    assert "in place of: attention kernel, tick graphs" in fleet.command("doctor").stdout


async def test_a_drain_hands_over_only_as_many_at_a_time_as_its_bytes_allow(fleet):
    flags = "large", "--adapter", f"{__name__}:Large", "--max-handover-bytes", 2500
    first, gateway = fleet.worker(*flags, "--drain-timeout", 600), fleet.gateway()
    async with contextlib.AsyncExitStack() as calls:
        for _ in range(6):
            await calls.enter_async_context(counting(gateway))
        await asyncio.to_thread(fleet.worker, *flags)
        first.signal(signal.SIGTERM)
        assert await asyncio.to_thread(first.wait) == 0
    assert (CountedAdapter.most, CountedAdapter.handing_over) == (2, set())


async def test_near_its_deadline_a_drain_moves_the_rest_without_their_large_state(
    fleet, monkeypatch
):
    monkeypatch.setattr(runtime, "_hurry_s", lambda timeout_s: timeout_s - 1.5)
    async with slow_drain(fleet, drain_timeout_s=600) as first:
        await eventually(lambda: len(SlowToRestore.restores) >= 4)
        assert SlowToRestore.restores.count("large") <= 1
        SlowToRestore.released.set()
        assert await asyncio.to_thread(first.wait) == 0


async def test_calls_that_are_left_at_the_deadline_go_on_as_after_a_crash(fleet, monkeypatch):
    monkeypatch.setattr(runtime, "_hurry_s", lambda timeout_s: 0)
    async with slow_drain(fleet, drain_timeout_s=1.5) as first:
        assert await asyncio.to_thread(first.wait) == 0
