import asyncio
import signal
import sys
import types
from pathlib import Path

import psutil
import pytest

from duplexfleet.client import connect
from duplexfleet.errors import FleetError
from tests.support.footage import plain, saved
from tests.support.processes import DUPLEXFLEET, PROBE, Process
from tests.support.waiting import eventually, until
from tests.support.wire import dial, spoken


def up(tmp_path, *args):
    return Process([DUPLEXFLEET, "up", *args, "--port", 0], tmp_path)


def ready(launcher):
    return types.SimpleNamespace(url=launcher.wait_for_line(r"Ready: connect to (ws://[^/]+)/")[1])


def assert_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(is_gone, processes)))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
async def test_it_serves_and_leaves_no_child_behind(tmp_path, how):
    if how == signal.SIGKILL and sys.platform != "linux":
        how = signal.SIGINT  # Only Linux lets a child follow a killed parent.
    with up(tmp_path, "echo", "--workers", 2, "--auth-token", "hunter2") as launcher:
        headers = {"additional_headers": {"Authorization": "Bearer hunter2"}}
        async with dial(ready(launcher), model="echo", options=headers) as wire:
            children = launcher.descendants()
            assert len(children) == 5
            assert not any("hunter2" in " ".join(child.cmdline()) for child in children)
            launcher.signal(how)
            events = await wire.rest()
        status = launcher.wait()
        assert_gone(children)
    if how != signal.SIGKILL:
        assert (status, events[-1]["code"]) == (0, "shutting_down")
        assert not Path(launcher.wait_for_line("unix://(.*)/redis.sock")[1]).exists()  # noqa: ASYNC240
        assert "Traceback" not in launcher.log


def test_ctrl_c_during_warm_up_leaves_no_child_behind(tmp_path):
    with up(tmp_path, *PROBE, "--warm-when", tmp_path / "never") as launcher:
        launcher.wait_for_line("blocked in a step")
        children = launcher.descendants()
        launcher.signal(signal.SIGINT)
        assert launcher.wait() == 0
        assert_gone(children)
    assert "Ready" not in launcher.log
    assert "exited" not in launcher.log


def test_a_worker_that_cannot_start_stops_everything(tmp_path):
    with up(tmp_path, "vision", "echo", "--adapter", "os:sep") as launcher:
        assert launcher.wait() == 1
    assert "must name VisionHooks" in launcher.log
    assert "vision exited with status 1" in launcher.log.splitlines()[-1]


async def test_sigterm_drains(tmp_path):
    with up(tmp_path, "echo") as launcher:
        async with dial(ready(launcher), model="echo") as wire:
            launcher.signal(signal.SIGTERM)
            launcher.wait_for_line("draining 1 sessions")
            await wire.say("still served")
            assert spoken(await wire.finish()) == "still served"
        assert launcher.wait() == 0


async def test_a_worker_that_dies_is_started_again(tmp_path):
    with up(tmp_path, "echo") as launcher:
        gateway = ready(launcher)
        next(child for child in launcher.descendants() if "worker" in child.cmdline()).kill()
        launcher.wait_for_line("(?s)starting it again.*serving echo")
        await eventually(lambda: echoes(gateway.url))


async def test_a_draining_worker_is_replaced_in_time_for_its_call(tmp_path):
    with up(tmp_path, "echo", "--drain-timeout", 600) as launcher:
        async with dial(ready(launcher), model="echo") as wire:
            assert launcher.wait_for_line(r"Try it in your browser: http://127\.0\.0\.1:\d+\n")
            old = next(child for child in launcher.descendants() if "worker" in child.cmdline())
            old.terminate()
            await asyncio.to_thread(assert_gone, [old])
            await wire.say("still served")
            assert spoken(await wire.finish()) == "still served"


async def echoes(url):
    try:
        async with connect(url, model="echo") as session:
            await session.send_text("hello")
            await session.finish()
            return await session.reply() == "hello"
    except FleetError:
        return False


async def test_the_model_example_runs_as_its_docstring_says(tmp_path):
    with up(tmp_path, "shouter", "--adapter", "examples.shouter:Shouter") as launcher:
        async with connect(ready(launcher).url, model="shouter") as session:
            await session.send_text("hello there")
            assert await session.reply() == "HELLO! THERE! "


async def test_the_hooks_example_runs_as_its_docstring_says(tmp_path):
    with up(tmp_path, "vision", "--adapter", "examples.darkness_alarm:hooks") as launcher:
        async with connect(ready(launcher).url) as session:
            for colour in ("white", "white", "black", "black"):
                await session.send_image(saved(plain(colour)))
            assert await session.reply() == "The picture has gone dark. Brightness is 0%."
            await session.send_image(saved(plain("white")))
            await session.send_text("How bright?")
            assert await session.reply() == "Brightness is 100%."
