"""Copying keys, limits and usage from a fleet on one Redis to a fleet on a cluster."""

import asyncio
import contextlib
import json

import pytest

from duplexfleet import admin
from duplexfleet.errors import SetupError
from tests.integration.admin.conftest import through_redis
from tests.support.in_process import InProcessFleet
from tests.support.processes import ROOT, Redis
from tests.support.redis_setups import with_sentinel
from tests.support.tenants import new_key, outcome


@pytest.fixture
def target(cluster, tmp_path):
    with InProcessFleet(cluster, tmp_path) as fleet:
        yield fleet


@contextlib.asynccontextmanager
async def admins(*fleets):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(admin.connect(**through_redis(f))) for f in fleets]


def use(fleet, sessions):
    fleet.redis.client.hincrby(fleet.key("usage", "a:b"), "sessions", sessions)


async def sessions_used(fleet):
    (usage,) = await fleet.usage()
    return usage.sessions


async def test_a_copied_key_opens_a_call_on_the_cluster_with_its_limits(fleet, target):
    key = await new_key(fleet, "acme", max_sessions=1, models=("echo",))
    other = await new_key(fleet, "bolt")
    fleet.command("limits", "--max-sessions", 2)
    flags = "--to-redis-url", target.redis_url, "--to-redis-prefix", target.prefix
    assert "2 new keys, 0 revocations, 1 limit," in fleet.command("copy", *flags).stdout
    assert json.loads(fleet.command("copy", *flags, "--json").stdout)["added_keys"] == 0
    target.worker("echo")
    gateway = target.gateway()
    assert await outcome(gateway, key, model="voice") == "model_not_allowed"
    async with contextlib.AsyncExitStack() as calls:
        outcomes = [await outcome(gateway, each, calls) for each in (key, key, other, other, None)]
    assert outcomes == ["admitted", "too_many_sessions", "admitted", "at_capacity", 403]


async def test_a_fleet_behind_sentinel_is_copied(target, tmp_path):
    with (
        with_sentinel(tmp_path) as (primary, _, sentinel),
        InProcessFleet(primary, tmp_path) as source,
    ):
        source.redis_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/fleet"
        await new_key(source, "a:b")
        use(source, 3)
        async with admins(source, target) as (old, new):
            assert (await old.copy_to(new)).added_keys == 1
            assert await sessions_used(new) == 3


async def test_usage_counts_once_however_often_and_whichever_way_it_is_copied(
    fleet, target, tmp_path
):
    third = InProcessFleet(fleet.redis, tmp_path)
    await new_key(fleet, "a:b")
    async with admins(fleet, target, third) as (old, new, other):
        use(fleet, 10**15)
        copies = await asyncio.gather(*(old.copy_to(new) for _ in range(3)))
        assert sum(copy.tenants_with_new_usage for copy in copies) == 1
        use(fleet, 1)
        use(target, 20)
        use(third, 300)
        for source, into in ((old, new), (old, other), (other, new), (new, old), (old, new)):
            await source.copy_to(into)
        assert await sessions_used(old) == await sessions_used(new) == 10**15 + 321
        assert await sessions_used(other) == 10**15 + 301


async def test_a_copy_goes_on_from_what_an_earlier_one_stored(fleet, target):
    sample = json.loads((ROOT / "tests/samples/copy-v1.json").read_text())
    await new_key(fleet, "a:b")
    fleet.redis.client.set(f"{fleet.prefix}:v1:identity", sample["identity"])
    for each, tag, hashes in ((fleet, "", "source"), (target, "{control}:", "target")):
        for name, fields in sample[hashes].items():
            each.redis.client.hset(f"{each.prefix}:v1:{tag}{name}", mapping=fields)
    async with admins(fleet, target) as (old, new):
        await old.copy_to(new)
        assert (await sessions_used(new), (await new.limits()).max_sessions) == (52, 300)


async def test_a_revocation_on_either_side_stays(fleet, target):
    async with admins(fleet, target) as (old, new):
        made = [await old.create_key("acme") for _ in range(130)]
        assert (await old.copy_to(new)).added_keys == len(made)
        await old.revoke_key(made[0])
        await new.revoke_key(made[1])
        copy = await old.copy_to(new)
        assert (copy.added_keys, copy.revoked_keys) == (0, 1)
        assert "neither snapshots" in copy.not_saved_because
        assert {key.id for key in await new.keys() if key.revoked} == {made[0].id, made[1].id}


async def test_limits_follow_the_source_unless_the_target_has_changed_them(fleet, target):
    async with admins(fleet, target) as (old, new):
        await old.set_limits(max_sessions=300, max_waiting=5, models={"a": 1, "b": 2, "c": 3})
        await new.set_limits(max_sessions=1000)
        await old.copy_to(new)
        await old.set_limits(max_waiting=6, models={"a": None})
        await new.set_limits(models={"b": None, "c": 4})
        copy = await old.copy_to(new)
        assert await new.limits() == admin.Limits(1000, 6, {"c": 4})
    assert (copy.changed_limits, copy.kept_limits) == (2, ["max_sessions", "model:b", "model:c"])


async def test_the_same_fleet_at_another_address_and_a_gateway_are_refused(target):
    result = target.command("copy", "--to-redis-url", target.redis.nodes[-1].url)
    assert (result.returncode, "this same fleet" in result.stderr) == (1, True)
    async with admins(target) as (direct,), admin.connect(target.gateway().url) as remote:
        with pytest.raises(SetupError, match="cannot go through a gateway"):
            await direct.copy_to(remote)


def test_the_target_has_a_password_of_its_own_which_is_never_shown(fleet, tmp_path):
    assert "--to-redis-url" in fleet.command("copy").stderr.splitlines()[-1]
    assert "--to-redis-url is not valid" in fleet.command("copy", "--to-redis-url", "h:1").stderr
    with Redis(tmp_path, "--requirepass", "p@ss") as guarded:
        copy = "copy", "--to-redis-url", guarded.url
        refused = fleet.command(*copy, DUPLEXFLEET_TO_REDIS_PASSWORD="wr0ng").stderr
        assert "give them in --to-redis-url" in refused
        assert "wr0ng" not in refused
        assert fleet.prefix in fleet.command(*copy, DUPLEXFLEET_TO_REDIS_PASSWORD="p@ss").stdout
