"""What `duplexfleet.admin` promises, through Redis and through a gateway alike."""

import asyncio
import json
import os
import re
import socket
import uuid

import msgspec
import pytest

from duplexfleet import admin
from duplexfleet.errors import FleetError, SetupError
from duplexfleet.recording.reading import MAX_EVENTS_BYTES, read_recording
from tests.integration.admin.conftest import TOKEN, through_gateway, through_redis
from tests.support.in_process import run_in_process
from tests.support.processes import PROBE, ROOT
from tests.support.tenants import outcome
from tests.support.waiting import PATIENCE_S
from tests.support.wire import dial

AWKWARD = "a\u2028b\x85c\n"  # Each of these ends a line for some reader.


@pytest.fixture(scope="module")
def module_fleet(module_fleet_on_each):
    return module_fleet_on_each


@pytest.fixture(params=["redis", "gateway"])
def way(request, live):
    return through_redis(live.fleet) if request.param == "redis" else through_gateway(live.gateway)


@pytest.fixture
def name():
    return f"call-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="module")
def probe(live):
    return live.fleet.worker(*PROBE)


async def until_closed(fleet, session):
    async for _ in fleet.events(session, follow=True):
        pass
    return await fleet.session(session)


async def test_sessions_are_listed_and_filtered(live, way, name):
    async with admin.connect(**way) as fleet:

        async def names(**filters):
            return [s.full_name for s in await fleet.sessions(**filters) if name in s.name]

        async with live.call(live.acme, f"{name}-over") as wire:
            await wire.finish()
        async with live.call(live.acme, name), live.call(live.bolt, name):
            both = [f"acme/{name}", f"bolt/{name}"]
            assert sorted(await names()) == both
            assert sorted(await names(model="echo", worker=live.echo.id)) == both
            assert await names(all=True, tenant=" acme") == [f"acme/{name}-over", f"acme/{name}"]
            assert await names(tenant="") == await names(model="x") == await names(worker="x") == []


async def test_a_name_means_its_open_session(live, way, name):
    async with admin.connect(**way) as fleet:
        for key in (live.acme, live.bolt):
            async with live.call(key, name) as wire:
                await wire.finish()
        with pytest.raises(admin.AmbiguousError, match="fits 2 sessions"):
            await fleet.session(name)
        async with live.call(live.bolt, name):
            found = await fleet.session(name)
            assert (found.tenant, found.state) == ("bolt", "open")
            for same in (found, found.id, found.id[:12].upper(), f" bolt/{name}"):
                assert (await fleet.session(same)).id == found.id
            assert not (await fleet.session(f"acme/{name}")).is_open
            async with live.call(live.acme, name):
                with pytest.raises(admin.AmbiguousError, match=found.id):
                    await fleet.session(name)


@pytest.mark.parametrize("unknown", ["", "../keys?x#", "0" * 32])
async def test_what_does_not_exist_is_not_found(way, unknown):
    async with admin.connect(**way) as fleet:
        operations = fleet.session, fleet.turns, fleet.export, fleet.kick, fleet.drain
        for operation in (*operations, fleet.revoke_key, lambda s: anext(fleet.events(s))):
            with pytest.raises(admin.NotFoundError):
                await operation(unknown)


async def test_a_listed_session_that_has_expired_has_no_turns(live, way, name):
    async with admin.connect(**way) as fleet, live.call(live.bolt, name):
        expired = msgspec.structs.replace(await fleet.session(name), id="f" * 32)
        assert await fleet.turns(expired) == []
        with pytest.raises(admin.NotFoundError):
            await anext(fleet.events(expired, follow=True))


@pytest.mark.parametrize("tenant", ["acme", "bolt"])
async def test_following_sees_every_event_until_the_end(live, way, name, tenant):
    said = [f"{AWKWARD}{number}" for number in range(75)]
    async with admin.connect(**way) as fleet, live.call(getattr(live, tenant), name) as wire:
        following, rows = fleet.events(name, follow=True), []
        for start in range(0, len(said), 25):  # Each burst fits into what Redis keeps.
            for text in said[start : start + 25]:
                await wire.say(text)
            while sum(row.type == "Text" for row in rows) < 2 * (start + 25):
                rows.append(await anext(following))
        await wire.finish()
        rows += [row async for row in following]
    for direction in ("in", "out"):
        texts = [row.summary for row in rows if (row.direction, row.type) == (direction, "Text")]
        assert texts == [f"text={text!r}" for text in said]
    assert (rows[0].type, rows[-1].type) == ("Open", "Closed")
    assert not any(row.missed_entries for row in rows)


async def test_turns_have_their_stages(live, probe, way, name):
    async with admin.connect(**way) as fleet, live.call(live.bolt, name, "probe") as wire:
        for _ in range(2):
            await wire.ask("count 2")
        await wire.finish()
        turns = await fleet.turns(await until_closed(fleet, name))
    assert [type(turn) for turn in turns] == [admin.Turn] * 2
    assert turns[0].response < turns[1].response
    assert turns[0].slowest_stage in turns[0].stages_ms


async def test_export_writes_the_recording_or_says_why_not(live, way, name, tmp_path):
    async with admin.connect(**way) as fleet:
        async with live.call(live.acme, name) as wire:
            for number in range(40):
                await wire.say(f"{AWKWARD}{number}")
            await wire.append("audio", "AAEC" * 50_000)
            await wire.finish()
        session = await until_closed(fleet, name)
        export = await fleet.export(name, file := tmp_path / "call.zip")
        with pytest.raises(SetupError, match="cannot write"):
            await fleet.export(name, tmp_path / "no" / "folder.zip")
        async with live.call(live.bolt, name):
            with pytest.raises(admin.NotFoundError, match="--record"):
                await fleet.export(name, file)
    with file.open("rb") as opened:
        events = [timed.event for timed in read_recording(opened, MAX_EVENTS_BYTES).timed_events]
    assert (export.id, export.events, export.flaws) == (session.id, len(events), [])
    assert [e.text for e in events if hasattr(e, "text")] == [f"{AWKWARD}{n}" for n in range(40)]
    assert [e.data for e in events if hasattr(e, "data")] == [b"\0\1\2" * 50_000]


async def test_kick_ends_a_session_once(live, way, name):
    async with admin.connect(**way) as fleet, live.call(live.bolt, name) as wire:
        ended = await fleet.kick(name)
        assert (ended.is_open, ended.error) == (False, "kicked")
        assert "kicked" in [event.get("code") for event in await wire.rest()]
        with pytest.raises(admin.NotFoundError, match="ended already"):
            await fleet.kick(ended)


@pytest.mark.parametrize("is_direct", [True, False])
async def test_drain_waits_for_a_workers_calls(in_process_fleet, is_direct):
    own = in_process_fleet  # In the module's fleet, the call could move to another test's worker.
    (first,), gateway = own.workers(1, "echo", "--slots", 3), own.gateway()
    way = through_redis(own) if is_direct else {"url": gateway.url}
    async with admin.connect(**way) as fleet, dial(gateway, model="echo") as wire:
        (worker,) = await fleet.workers()
        assert (worker.id, worker.state, worker.sessions) == (first.id, "ready", 1)
        assert [pool.free_slots for pool in await fleet.pools() if pool.workers] == [2]
        (second,) = own.workers(1, "echo")
        with pytest.raises(admin.AmbiguousError, match="several workers have the pid"):
            await fleet.drain(os.getpid())
        assert (await fleet.drain(worker)).sessions == 1
        assert [session.worker for session in await fleet.sessions()] == [second.id]
        with pytest.raises(admin.WaitTimeoutError, match=r"has 1 session$"):
            await fleet.drain(second.id, wait_s=0)
        await wire.finish()
    assert [await asyncio.to_thread(each.wait) for each in (first, second)] == [0, 0]


async def test_limits_are_changed_one_by_one(live, way):
    async with admin.connect(**way) as fleet:
        await fleet.set_limits(max_sessions=50, models={"echo ": 0, "a:b": 2})
        assert await outcome(live.gateway, live.bolt) == "at_capacity"
        changed = await fleet.set_limits(max_waiting=0, models={"echo": None})
        assert changed == await fleet.limits() == admin.Limits(50, 0, {"a:b": 2})
        for bad in ({"max_sessions": -1}, {"max_waiting": "3"}, {"models": {" ": 1}}):
            with pytest.raises(FleetError, match=r"max_|model"):
                await fleet.set_limits(**bad)
        none = await fleet.set_limits(max_sessions=None, max_waiting=None, models={"a:b": None})
        assert none == admin.Limits(None, None, {})


async def test_a_keys_life(live, way, name):
    async with admin.connect(**way) as fleet:
        for tenant, limits in ((" ", {}), (name, {"models": "echo"}), (name, {"max_sessions": 0})):
            with pytest.raises(FleetError, match=r"tenant|models|max_sessions"):
                await fleet.create_key(tenant, **limits)
        new = await fleet.create_key(name, max_sessions=1, models=["echo", "echo"])
        (listed,) = await fleet.keys(tenant=name)
        assert (listed.id, listed.models, listed.revoked) == (new.id, ("echo",), None)
        assert new.key not in repr(listed)
        async with live.call(new.key, name) as wire:
            assert await outcome(live.gateway, new.key) == "too_many_sessions"
            revoked = await fleet.revoke_key(new.key, kick=True)
            assert "kicked" in [event.get("code") for event in await wire.rest()]
        assert (revoked.sessions, revoked.saved) == (1, False)
        assert "neither snapshots" in revoked.not_saved_because
        assert revoked.revoked >= revoked.created
        assert await outcome(live.gateway, new.key) == 403
        async with asyncio.timeout(PATIENCE_S):
            while not [u for u in await fleet.usage() if (u.tenant, u.sessions) == (name, 1)]:
                await asyncio.sleep(0.02)


async def test_use_after_the_block_is_refused(way):
    async with admin.connect(**way) as fleet:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        await fleet.sessions()


async def test_wrong_credentials_are_unauthorized(live):
    stranger = live.fleet.redis_url.replace("://", "://nobody:wrong@")
    ways = [through_gateway(live.gateway, token) for token in (None, "wrong", live.acme)]
    for way in (*ways, through_redis(live.fleet, stranger)):
        with pytest.raises(admin.UnauthorizedError):
            async with admin.connect(**way):
                pass


@pytest.mark.parametrize(("argument", "scheme"), [("url", "wss"), ("redis_url", "redis")])
async def test_a_fleet_that_does_not_answer_is_unreachable(argument, scheme, monkeypatch):
    monkeypatch.setattr("duplexfleet.plane.redis.startup._STARTUP_WAIT_S", 0)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(admin.UnreachableError, match=f"cannot reach .*{address}"):
            async with admin.connect(**{argument: f"{scheme}://{address}"}):
                pass


@pytest.mark.parametrize("argument", ["url", "redis_url"])
async def test_an_address_that_is_not_valid_is_no_outage(argument):
    with pytest.raises(SetupError, match="url is not valid"):
        async with admin.connect(**{argument: "ftp://127.0.0.1"}):
            pass


async def test_reading_needs_only_the_manuals_read_only_user(live, name, tmp_path):
    rule = re.search(r"ACL SETUSER .*", (ROOT / "docs" / "operations.md").read_text())[0]
    rule = rule.replace("duplexfleet", live.fleet.prefix).replace("reader", name)
    clients = [node.client for node in getattr(live.fleet.redis, "nodes", [live.fleet.redis])]
    for client in clients:
        client.execute_command(*rule.split())
    reader = through_redis(live.fleet, live.fleet.redis_url.replace("://", f"://{name}:PASSWORD@"))
    async with admin.connect(**reader) as fleet, live.call(live.acme, name) as wire:
        for listing in (fleet.sessions, fleet.workers, fleet.pools, fleet.keys, fleet.usage):
            assert await listing()
        await fleet.limits()
        await fleet.turns(name)
        await fleet.export(name, tmp_path / "call.zip")
        assert [row async for row in fleet.events(name)]
        refused = {e["object"] for c in clients for e in c.acl_log() if e["username"] == name}
        assert refused <= {"client|setinfo"}

        changes = fleet.kick(name), fleet.drain(live.echo.id), fleet.set_limits(max_sessions=0)
        for change in (*changes, fleet.create_key(name), fleet.revoke_key(live.acme)):
            with pytest.raises(admin.UnauthorizedError):
                await change
        await wire.say("undisturbed")
        assert (await wire.until("response.delta"))[-1]["data"] == "undisturbed"


def without_timings(fields):
    return {name: value for name, value in fields.items() if name not in ("step_ms", "lag_ms")}


async def test_the_commands_print_the_same_on_both_ways(live, probe, name, tmp_path):
    async with admin.connect(**through_redis(live.fleet)) as fleet:
        key = (await fleet.create_key(name, record=True)).key
        async with live.call(key, name, "probe") as wire:
            await wire.ask("count 2")
            await wire.finish()
        session = await until_closed(fleet, name)
        async with asyncio.timeout(PATIENCE_S):
            while not (session := await fleet.session(name)).used.session_ms:
                await asyncio.sleep(0.02)

    def printed(*command):
        direct = live.fleet.command(*command)
        remote = run_in_process(*command, "--url", live.gateway.url, DUPLEXFLEET_AUTH_TOKEN=TOKEN)
        assert (remote.returncode, remote.stderr) == (direct.returncode, direct.stderr)
        return direct.stdout, remote.stdout

    sessions = "sessions", "--all", "--tenant", name
    exported = "export", name, "-o", tmp_path / "call.zip"
    for command in (sessions, ("tail", name), ("keys", "list"), ("limits",), ("kick", name)):
        direct, remote = printed(*command)
        assert direct == remote
    direct, remote = printed(*sessions, "--json")
    assert direct == remote
    assert json.loads(remote) == json.loads(msgspec.json.encode([session]))
    direct, remote = map(json.loads, printed(*exported, "--json"))
    assert direct | {"size_bytes": 0} == remote | {"size_bytes": 0}
    for command in ("workers", "usage", "top"):
        assert len({output.splitlines()[0] for output in printed(command)}) == 1
        direct, remote = (
            json.loads(output, object_hook=without_timings) for output in printed(command, "--json")
        )
        assert direct == remote
