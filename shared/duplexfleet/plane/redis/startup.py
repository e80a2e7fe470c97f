"""The checks with which a process or a command refuses a Redis that the fleet cannot run on."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, NoPermissionError, ReadOnlyError

from duplexfleet.errors import SetupError
from duplexfleet.plane.redis.protocol import parse_info
from duplexfleet.plane.redis.server import FAILURES, TIMEOUT_S, RedisServer

_MIN_VERSION = (7, 0)
_STARTUP_WAIT_S = 3.0  # Process managers start Redis and its clients at the same moment.


class RedisAccessError(SetupError):
    """Redis answers, but refuses the credentials, or lets their user do too little."""


class RedisUnreachableError(SetupError):
    """Redis does not answer at this address, though it may later."""


@contextlib.asynccontextmanager
async def checked(server: RedisServer) -> AsyncIterator[RedisServer]:
    """Follow the server's primaries while the block runs, and then close it.

    Raises `SetupError` unless Redis answers and is of a kind that the fleet supports.
    """
    async with contextlib.aclosing(server):
        await _check_server(server)
        async with server.following_primaries():
            yield server


async def _check_server(server: RedisServer) -> None:
    info, connection = await _wait_for_info(server)
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise SetupError(
            f"{server.address} is a Sentinel: give it as redis+sentinel://HOST:PORT/SERVICE"
        )
    version = info["redis_version"]
    if tuple(map(int, version.split(".")[:2])) < _MIN_VERSION:
        raise SetupError(f"Redis at {server.address} is {version}: upgrade it to 7.0 or later")
    if info.get("cluster_enabled") == "1":
        await server.join_cluster(connection)
    elif server.seeds:
        raise SetupError(f"Redis at {server.address} is no cluster: give it as redis://HOST:PORT")


async def _wait_for_info(server: RedisServer) -> tuple[dict[str, str], AbstractConnection]:
    """Also return the connection that got it, which is closed. Each seed is tried at least once."""
    give_up_at = time.monotonic() + _STARTUP_WAIT_S
    seeds, attempts = itertools.cycle(server.seeds), 0
    while True:
        connection, attempts = server.connection(next(seeds, None)), attempts + 1
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await server.connect(connection)
                await connection.send_command("INFO")
                return parse_info(await connection.read_response()), connection
        except FAILURES as error:
            if isinstance(error, AuthenticationError | NoPermissionError):
                raise RedisAccessError(_advice_for(error, server.address)) from None
            if _is_for_another_name(error):
                raise SetupError(_advice_for(error, server.address)) from None
            if time.monotonic() > give_up_at and attempts >= len(server.seeds):
                raise RedisUnreachableError(_advice_for(error, server.address)) from None
            await asyncio.sleep(0.1)
        finally:
            await connection.disconnect(nowait=True)


def _is_for_another_name(error: Exception) -> bool:
    """redis-py keeps only the text of the TLS error."""
    return "mismatch, certificate is not valid for" in str(error)


def _advice_for(error: Exception, address: str) -> str:
    cause = str(error).rstrip(".") or "no answer"
    if isinstance(error, AuthenticationError):
        return (
            f"Redis at {address} refused the credentials: "
            "give them in --redis-url, as redis://USER:PASSWORD@HOST:PORT"
        )
    if isinstance(error, NoPermissionError):
        return f"Redis at {address} refused a command ({cause}): use the ACL in docs/redis.md"
    if isinstance(error, ReadOnlyError):
        return (
            f"Redis at {address} is a replica: "
            "give --redis-url the primary, or redis+sentinel://HOST:PORT/SERVICE"
        )
    if _is_for_another_name(error):
        return (
            f"the certificate of Redis at {address} is for another name: use the name in the "
            "certificate, or add ssl_check_hostname=false to the query of --redis-url"
        )
    return (
        f"cannot reach Redis at {address} ({cause}): start it, correct "
        "--redis-url, or run `duplexfleet up` without one for a private Redis"
    )
