"""What an operator changes while the fleet runs."""

from collections.abc import Mapping

from duplexfleet.plane import scripts
from duplexfleet.plane.pipe import Pipe, as_fields

MAX_SESSIONS, MAX_WAITING = "max_sessions", "max_waiting"
MODEL_PREFIX = "model:"  # Followed by an id, or by a kind for each model of that kind.


async def read_limits(pipe: Pipe) -> dict[str, int]:
    stored = as_fields(await pipe.command("HGETALL", pipe.keys("limits")))
    return {name: int(stored[name]) for name in sorted(stored)}


async def change_limits(pipe: Pipe, changes: Mapping[str, int | None]) -> None:
    """`None` takes a limit away, so that the gateways' own flag holds again."""
    for name, limit in changes.items():
        if limit is None:
            await pipe.command("HDEL", pipe.keys("limits"), name)
        else:
            await pipe.command("HSET", pipe.keys("limits"), name, limit)


async def kick(pipe: Pipe, session: str) -> bool:
    """Return whether it was open. Both its sides end it within a beat."""
    return bool(await pipe.script(scripts.KICK, session))


async def sessions_of_key(pipe: Pipe, key_id: str) -> list[str]:
    """Neither its jobs nor its callers in line."""
    members = await pipe.command("ZINTER", 2, pipe.keys("key_leases", key_id), pipe.keys("leases"))
    return [member.decode() for member in members]
