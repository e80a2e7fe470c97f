"""`duplexfleet up`, as a real process with real children."""

import asyncio
import json
import signal
import sys
import types
from pathlib import Path

import psutil
import pytest

from duplexfleet.admin.connecting import locate
from duplexfleet.client import connect
from duplexfleet.errors import FleetError
from duplexfleet.process.settings import RedisSettings
from tests.support.footage import plain, saved
from tests.support.in_process import environment_with, run_in_process
from tests.support.processes import DUPLEXFLEET, PROBE, Process
from tests.support.tenants import outcome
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
        how = signal.SIGINT  # Only Linux kills a child when its parent is killed.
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


def test_the_commands_find_it_until_it_is_killed(tmp_path):
    same_user = {"DUPLEXFLEET_RUN_DIR": str(tmp_path / "run")}
    with Process([DUPLEXFLEET, "up", "echo", "--port", 0], tmp_path, **same_user) as launcher:
        url = ready(launcher).url
        found = run_in_process("workers", "--json", **same_user)
        assert found.stderr == f"Using your `duplexfleet up` at {url}.\n"
        assert [worker["pid"] for worker in json.loads(found.stdout)] == [worker_of(launcher).pid]
        assert "echo workers" in run_in_process("doctor", **same_user).stdout
        assert len(list((tmp_path / "run").iterdir())) == 1
    with environment_with(**same_user):
        assert locate({}) == RedisSettings()
    assert list((tmp_path / "run").iterdir()) == []


async def test_it_passes_require_auth_on_to_its_gateway(tmp_path):
    with up(tmp_path, "echo", "--require-auth") as launcher:
        assert await outcome(await asyncio.to_thread(ready, launcher)) == 403
        launcher.signal(signal.SIGINT)
        assert launcher.wait() == 0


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


async def test_it_replaces_a_worker_that_dies_or_drains_and_then_drains_on_sigterm(tmp_path):
    with up(tmp_path, "echo", "--drain-timeout", 600) as launcher:
        gateway = ready(launcher)
        assert launcher.wait_for_line(r"Try it in your browser: http://127\.0\.0\.1:\d+\n")

        worker_of(launcher).kill()
        launcher.wait_for_line("(?s)starting it again.*serving echo")
        await eventually(lambda: echoes(gateway.url))

        async with dial(gateway, model="echo") as wire:
            (draining := worker_of(launcher)).terminate()
            await asyncio.to_thread(assert_gone, [draining])
            await wire.say("still served")
            assert spoken(await wire.finish()) == "still served"

        async with dial(gateway, model="echo") as wire:
            launcher.signal(signal.SIGTERM)
            launcher.wait_for_line(r"gateway .* draining 1 sessions")
            await wire.say("still served")
            assert spoken(await wire.finish()) == "still served"
        assert launcher.wait() == 0


def worker_of(launcher):
    return next(child for child in launcher.descendants() if "worker" in child.cmdline())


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
