"""Typed calls of the scripts in `lua/`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from duplexfleet import json
from duplexfleet.plane.redis.connection import Argument, PipelinedConnection, as_fields
from duplexfleet.plane.redis.scripts import Script

STORE_SECRET = Script("tenants", "store_secret")
STORE_REVOCATION = Script("tenants", "store_revocation")
REPORT_USAGE = Script("tenants", "report_usage")
MERGE_KEYS = Script("tenants", "merge_keys")
MERGE_LIMITS = Script("tenants", "merge_limits")
MERGE_USAGE = Script("tenants", "merge_usage")
READ_USAGE_ORIGINS = Script("tenants", "read_usage_origins")


class UsageRow(NamedTuple):
    session: str
    tenant: str  # Empty for the operator's sessions.
    counts: dict[str, int]


async def store_secret(
    connection: PipelinedConnection,
    digest: str,
    secret: bytes,
    *,
    key_id: str,
    life_ms: int,
    max_secrets: int,
) -> int | None:
    """Return when the secret expires, in milliseconds, or None if its key has too many."""
    args = digest, secret, key_id, life_ms, max_secrets
    return int(await connection.script(STORE_SECRET, *args)) or None


async def store_revocation(connection: PipelinedConnection, key_id: str, record: bytes) -> None:
    await connection.script(STORE_REVOCATION, key_id, record)


async def report_usage(
    connection: PipelinedConnection, process_id: str, report_number: int, rows: Iterable[UsageRow]
) -> None:
    encoded = (json.encode(tuple(row)) for row in rows)
    await connection.script(REPORT_USAGE, process_id, report_number, *encoded)


async def merge_keys(
    connection: PipelinedConnection, records: Mapping[str, str]
) -> tuple[int, int]:
    """Return how many keys were new, and how many that were valid are now revoked."""
    added, revoked = await connection.script(MERGE_KEYS, *_flat(records))
    return added, revoked


async def merge_limits(
    connection: PipelinedConnection, origin: str, limits: Mapping[str, str]
) -> tuple[int, list[str]]:
    """Return how many limits were changed, and the names of those that were kept different."""
    changed, differing = await connection.script(MERGE_LIMITS, origin, *_flat(limits))
    return changed, sorted(map(bytes.decode, differing))


async def merge_usage(
    connection: PipelinedConnection, tenant: str, by_origin: Mapping[str, int]
) -> bool:
    """Return whether any of it was new."""
    return bool(await connection.script(MERGE_USAGE, tenant, *_flat(by_origin)))


async def read_usage_origins(
    connection: PipelinedConnection, tenant: str
) -> tuple[dict[str, int], dict[str, int]]:
    """Return a tenant's totals by name, and what was copied into them by ORIGIN:NAME."""
    totals, copied = (
        {field: int(count) for field, count in as_fields(reply).items()}
        for reply in await connection.script(READ_USAGE_ORIGINS, tenant)
    )
    return totals, copied


def _flat(fields: Mapping[str, Argument]) -> list[Argument]:
    return [word for pair in fields.items() for word in pair]
