"""Copying what no process could write again, from one fleet to another: keys, limits and usage.

Both fleets may be serving calls. Each step is atomic in the target and safe to repeat, so a copy
that fails half way is simply made again.

Usage is copied by its *origin*, the fleet in which it was first counted, and the target remembers
how much it has of each. So nothing counts twice, even if it comes back or arrives by two ways.
"""

import contextlib
import secrets
from typing import NamedTuple

import msgspec

from duplexfleet.errors import SetupError
from duplexfleet.plane.redis.connection import PipelinedConnection, as_fields
from duplexfleet.plane.tenants import saving, scripts
from duplexfleet.plane.tenants.credentials import ApiKey

_KEYS_PER_SCRIPT = 128


class CopyCounts(NamedTuple):
    added_keys: int
    revoked_keys: int
    changed_limits: int
    kept_limits: list[str]
    tenants_with_new_usage: int
    not_saved_because: str | None


async def copy_fleet(source: PipelinedConnection, target: PipelinedConnection) -> CopyCounts:
    """Raises `SetupError` if both are one fleet. The source gets an identity, and nothing else."""
    source_id, target_id = await _identity(source), await _identity(target)
    if source_id == target_id:
        raise SetupError(
            "the target is this same fleet, or was restored from its backup: give another "
            "fleet's Redis or prefix"
        )
    # The limits go first, so that no copied key opens a call without them.
    limits = as_fields(await source.command("HGETALL", source.keys("limits")))
    changed_limits, kept_limits = await scripts.merge_limits(target, source_id, limits)
    records = as_fields(await source.command("HGETALL", source.keys("api_keys")))
    added_keys, revoked_keys = await _merge_keys(target, list(records.items()))
    tenants_with_new_usage = 0
    for tenant in {msgspec.json.decode(record, type=ApiKey).tenant for record in records.values()}:
        by_origin = await _usage_by_origin(source, source_id, tenant)
        foreign = {field: n for field, n in by_origin.items() if not field.startswith(target_id)}
        tenants_with_new_usage += await scripts.merge_usage(target, tenant, foreign)
    not_saved_because = None
    if revoked_keys:  # As after `keys revoke`, a crash must not bring them back.
        try:
            await saving.save(target)
        except saving.NotSavedError as error:
            not_saved_because = str(error)
    return CopyCounts(
        added_keys,
        revoked_keys,
        changed_limits,
        kept_limits,
        tenants_with_new_usage,
        not_saved_because,
    )


async def _identity(fleet: PipelinedConnection) -> str:
    """A random id, made on first use. A URL would not do, because one Redis has many."""
    key, new = fleet.keys("identity"), secrets.token_hex(16)
    if known := await fleet.command("GET", key) or await fleet.command(
        "SET", key, new, "NX", "GET"
    ):
        return str(known.decode())
    # If a crash lost the id but not the usage, the next copy would add all of that again.
    with contextlib.suppress(saving.NotSavedError):
        await saving.save(fleet)
    return new


async def _merge_keys(
    target: PipelinedConnection, records: list[tuple[str, str]]
) -> tuple[int, int]:
    counts = [
        await scripts.merge_keys(target, dict(records[start : start + _KEYS_PER_SCRIPT]))
        for start in range(0, len(records), _KEYS_PER_SCRIPT)
    ]
    return sum(added for added, _ in counts), sum(revoked for _, revoked in counts)


async def _usage_by_origin(
    fleet: PipelinedConnection, fleet_id: str, tenant: str
) -> dict[str, int]:
    """Its fields are ORIGIN:NAME. What was not copied into the fleet is its own."""
    own, copied = await scripts.read_usage_origins(fleet, tenant)
    for field, count in copied.items():
        name = field.partition(":")[2]
        own[name] = own.get(name, 0) - count
    return copied | {f"{fleet_id}:{name}": count for name, count in own.items()}
