"""The commands that look at a fleet, as a user who may neither write nor run KEYS."""

import asyncio
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import types
from pathlib import Path

import pytest

from duplexfleet.plane.fleet import connect
from duplexfleet_ops.launch.private_redis import find_redis_server
from tests.e2e.operations.conftest import MANUAL, PASSWORD
from tests.support.processes import DUPLEXFLEET, PROBE, Process, Redis, clean_environment, run
from tests.support.waiting import PATIENCE_S, eventually, until
from tests.support.wire import dial, spoken

HOSTILE = "\x1b[2J[bold red]x[/]\n\u202e"


@pytest.fixture(scope="module")
def live(guarded_fleet):
    """Sessions of `acme` are recorded; those of `bolt` are not."""

    async def create_keys():
        async with connect(guarded_fleet.settings) as plane:
            acme, _ = await plane.credentials.create_key("acme", is_recorded=True)
            return acme, (await plane.credentials.create_key("[bolt]"))[0]

    acme, bolt = asyncio.run(create_keys())
    gateway = guarded_fleet.gateway("--auth-token", "root", "--max-recording-bytes", 400_000)
    (echo,) = guarded_fleet.workers(1, "echo")
    probe = guarded_fleet.worker_process(*PROBE)

    def call(token, name, model="echo", **query):
        options = {"additional_headers": {"Authorization": f"Bearer {token}"}}
        return dial(gateway, options=options, model=model, session_id=name, **query)

    return types.SimpleNamespace(
        fleet=guarded_fleet, echo=echo, probe=probe, call=call, acme=acme, bolt=bolt
    )


def id_of(fleet, name):
    return fleet.redis.client.get(f"{fleet.prefix}:v1:name:{name}").decode()


def field_of(fleet, session, name):
    return int(fleet.redis.client.hget(f"{fleet.prefix}:v1:session:{session}", name) or 0)


async def test_sessions_workers_and_top_show_who_is_where(live):
    fleet = live.fleet
    async with live.call("root", "over") as over:
        await over.finish()
    async with live.call(live.bolt, "one", resume=1, greet=False) as one:
        await one.until("session.created")
        async with live.call("root", "two", "probe"):
            listed = fleet.report("sessions")
            assert [(s["name"], s["tenant"], s["worker"], s["state"]) for s in listed] == [
                ("one", "[bolt]", live.echo.id, "open"),
                ("two", "", live.probe.id, "open"),
            ]
            assert listed[0]["id"] == id_of(fleet, "[bolt]/one")
            digest = fleet.redis.client.hget(
                f"{fleet.prefix}:v1:session:{listed[0]['id']}", "token_digest"
            )
            assert digest.decode() not in json.dumps(listed)

            table = fleet.read_only("sessions", "--all", "--model", "echo").stdout
            assert re.search(r"over +- +echo +closed", table)
            assert re.search(rf"{listed[0]['id'][:12]} +one +\[bolt\] +echo +open", table)
            assert "two" not in table
            assert fleet.report("sessions", "--tenant", "[bolt]", "--worker", live.probe.id) == []

            workers = {w["id"]: (w["pid"], w["sessions"]) for w in fleet.report("workers")}
            assert workers == {live.echo.id: (os.getpid(), 1), live.probe.id: (live.probe.pid, 1)}
            assert re.search(
                rf"{live.echo.id} .* ready .* {os.getpid()}", fleet.read_only("workers").stdout
            )

            first, _ = fleet.report("top", "-n", 2, "--interval", 0.01)
            pools = {pool["kind"]: pool["occupied_slots"] for pool in first["pools"]}
            assert (pools, len(first["sessions"])) == ({"echo": 1, "probe": 1}, 2)
            assert "Sessions: 2  Workers: 2" in fleet.read_only("top").stdout


async def test_top_redraws_a_terminal_and_restores_it(live):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 80, 0, 0))
    command = [DUPLEXFLEET, "top", "--interval", "0.05", *live.fleet.read_only_flags]
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    environment = clean_environment(TERM="xterm", COLUMNS="80", LINES="40")
    top = subprocess.Popen(command, stdout=theirs, env=environment)  # noqa: ASYNC220
    try:
        until(lambda: shows(live.echo.id))
        async with live.call("root", "newcomer"):
            until(lambda: shows(id_of(live.fleet, "newcomer")[:12]))
        top.send_signal(signal.SIGINT)
        until(lambda: shows("\x1b[?1049l"))  # `top` has left the alternate screen.
        assert top.wait(PATIENCE_S) == 130
    finally:
        top.kill()
        top.wait()
        os.close(ours)
        os.close(theirs)


async def test_a_name_means_one_session_or_is_refused(live):
    fleet = live.fleet
    async with live.call(live.acme, "twin") as earlier:
        await earlier.finish()
    async with live.call(live.acme, "twin") as acme, live.call(live.bolt, "twin") as bolt:
        acme_id, bolt_id = id_of(fleet, "acme/twin"), id_of(fleet, "[bolt]/twin")
        refused = fleet.command("kick", "twin")
        assert refused.returncode == 1
        assert set(re.findall(r"[0-9a-f]{32}", refused.stderr)) == {acme_id, bolt_id}
        assert "no session has" in fleet.command("kick", acme_id[:3]).stderr

        kicked = json.loads(fleet.command("kick", "acme/twin", "--json").stdout)
        assert (kicked["id"], kicked["error"]) == (acme_id, "kicked")
        assert "kicked" in [event.get("code") for event in await acme.rest()]
        assert "has ended already" in fleet.command("kick", acme_id).stderr

        await bolt.say("still here")
        assert spoken(await bolt.until("response.delta")) == "still here"
        assert fleet.command("kick", bolt_id[:10].upper()).stdout.startswith(bolt_id)


async def test_tail_merges_and_times_a_recorded_session(live):
    async with live.call(live.acme, "timed", "probe") as wire:
        await wire.append("audio", "AAAA" * 50_000)  # Three entries.
        await wire.append("audio", "AAAA")
        await wire.ask("count 2")
        await wire.append("image", "AAAA")
        await wire.finish()
    lines = live.fleet.report("tail", "timed")
    assert [(line["direction"], line["type"]) for line in lines[:9]] == [
        *[("in", "Open"), ("out", "Opened"), ("in", "Audio"), ("in", "Audio"), ("in", "Text")],
        *[("out", "ResponseStarted"), ("out", "Text"), ("out", "Text"), ("out", "ResponseEnded")],
    ]
    assert lines[2]["sound"]["size_bytes"] == 150_000
    question, started, first, second = lines[4:8]
    assert started["after_input_ms"] == started["at_ms"] - question["at_ms"]
    # The wait counts from the gateway, so it has the question's way to Redis too.
    since_question_ms = first["at_ms"] - question["at_ms"]
    assert since_question_ms <= first["lag_ms"] <= since_question_ms + question["to_redis_ms"] + 1
    assert first["first_output_ms"] == pytest.approx(first["lag_ms"], abs=0.5)
    assert (first["after_input_ms"], second["first_output_ms"]) == (None, None)
    assert all(line["to_redis_ms"] >= 0 and not line["missed_entries"] for line in lines)

    shown = live.fleet.read_only("tail", "timed").stdout
    assert "code='unsupported_modality'" in shown
    assert len(shown) < 3000


async def test_tail_says_what_was_trimmed_and_follows_to_the_end(live, tmp_path):
    fleet = live.fleet
    async with live.call(live.bolt, "long") as wire:
        for number in range(50):
            await wire.say(f"early{number}")
        session = id_of(fleet, "[bolt]/long")
        await eventually(lambda: field_of(fleet, session, "worker_read") == 51)
        with Process([DUPLEXFLEET, "tail", "-f", "long", *fleet.read_only_flags], tmp_path) as tail:
            tail.wait_for_line(r"in .* text='early49'")
            await wire.say(HOSTILE)
            tail.wait_for_line("out .* response.delta #1 +text=" + re.escape(repr(HOSTILE)))
            assert tail.popen.poll() is None
            said = spoken(await wire.finish())
            assert tail.wait() == 0
    assert said == "".join(f"early{number}" for number in range(50)) + HOSTILE
    assert all(map(str.isprintable, tail.log.split("\n")))
    assert "19 entries of the input are gone" in tail.log
    assert re.findall(r" in .*early(\d+)", tail.log) == list(map(str, range(18, 50)))
    assert re.search(r"out .* Closed\n.*not recorded.*\nClosed after", tail.log)


async def test_a_recording_that_is_cut_short_says_so_and_tail_reads_on(live, tmp_path):
    async with live.call(live.acme, "big") as wire:
        await wire.say("first")
        await wire.append("audio", "AAAA" * 100_000)
        await wire.say("last")
        await wire.finish()
    exported = live.fleet.read_only("export", "big", cwd=tmp_path)
    assert "cut short" in exported.stderr
    assert (tmp_path / exported.stdout.strip()).stat().st_mode & 0o777 == 0o600
    assert "exists: to replace it" in live.fleet.read_only("export", "big", cwd=tmp_path).stderr
    outputs = [n["summary"] for n in live.fleet.report("tail", "big") if n["direction"] == "out"]
    assert outputs[2:5] == ["text='first'", "300000 bytes, format not known", "text='last'"]


async def test_export_says_how_to_record_and_leaves_the_file(live, tmp_path):
    (file := tmp_path / "call.zip").write_text("precious")
    async with live.call(live.bolt, "unrecorded"):
        refused = live.fleet.read_only("export", "unrecorded", "-o", file)
    assert refused.returncode == 1
    assert "--record" in refused.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


async def test_the_manuals_recipes_run(live):
    fleet = live.fleet
    program = Path(find_redis_server().replace("-server", "-cli"))
    alias = f'redis-cli() {{ "{program}" -p {fleet.redis.port} "$@"; }}\n'
    recipes = re.search(r"```sh\n(now.*?)```", MANUAL, re.DOTALL)[1]
    leases = f"{fleet.prefix}:v1:leases"
    await eventually(lambda: not fleet.redis.client.zcard(leases))
    async with live.call("root", "call-7"):
        script = alias + recipes.replace("duplexfleet", fleet.prefix)
        *workers, count, model, worker = run(
            "-ec", script, command="bash", REDISCLI_AUTH=PASSWORD
        ).stdout.split()
    assert set(workers) == {live.echo.id, live.probe.id}
    assert (count, model, worker) == ("1", "echo", live.echo.id)


def test_doctor_works_without_config_and_nothing_else_was_refused(live):
    findings = {finding["check"]: finding for finding in live.fleet.report("doctor")}
    assert findings["eviction"]["status"] == findings["echo workers"]["status"] == "ok"
    assert findings["pub/sub buffers"]["status"] == findings["persistence"]["status"] == "unknown"
    refused = {entry["object"] for entry in live.fleet.redis.client.acl_log()}
    assert refused - {"client|setinfo"} == {"config|get"}


def test_drain_reports_for_a_script(live):
    spare = live.fleet.worker_process("echo")
    drained = live.fleet.command("drain", spare.pid, "--json")
    assert json.loads(drained.stdout) == {"id": spare.id, "sessions": 0}
    assert spare.wait() == 0


async def test_tail_follows_a_call_through_a_restart_of_redis(
    disposable_in_process_fleet, tmp_path
):
    fleet = disposable_in_process_fleet
    fleet.worker("echo")
    where = "--redis-url", fleet.redis_url, "--redis-prefix", fleet.prefix
    async with dial(fleet.gateway(), model="echo", session_id="call") as wire:
        with Process([DUPLEXFLEET, "tail", "call", "-f", *where], tmp_path) as tail:
            await wire.say("before")
            tail.wait_for_line("out .*'before'")
            fleet.redis.signal(signal.SIGKILL)
            tail.wait_for_line("Redis failed")
            fleet.redis.wait()
            with Redis(tmp_path, port=fleet.redis.port):
                await wire.say("after")
                await wire.finish()
                assert tail.wait() == 0
    assert re.findall(r"out .*'(before|after)'", tail.log) == ["before", "after"]


def test_ten_thousand_sessions_are_read_in_small_commands(disposable_in_process_fleet):
    fleet, client = disposable_in_process_fleet, disposable_in_process_fleet.redis.client
    fill = """
    for n = 1, 10000 do
      local id = string.format('%032x', n)
      redis.call('ZADD', ARGV[1] .. 'sessions', n, id)
      redis.call('HSET', ARGV[1] .. 'session:' .. id, 'name', 'n' .. n, 'opened_at', n,
        'gateway_until', '99999999999999', 'worker_until', n % 2 == 0 and '99999999999999' or 1)
    end"""
    client.eval(fill, 0, f"{fleet.prefix}:v1:")
    client.zadd(f"{fleet.prefix}:v1:sessions", {"f" * 32: 1})  # Its record has expired.
    client.config_resetstat()
    listed = json.loads(fleet.command("sessions", "--json").stdout)
    assert [session["name"] for session in listed] == [f"n{n}" for n in range(1, 10_001)]
    assert [session["state"] for session in listed[:2]] == ["moving", "open"]
    calls = {name[8:]: stats["calls"] for name, stats in client.info("commandstats").items()}
    assert calls.keys() <= {
        "zscan",
        "hgetall",
        "time",
        "info",
        "config|resetstat",
        "client|setinfo",
    }
    assert calls["zscan"] >= 30
