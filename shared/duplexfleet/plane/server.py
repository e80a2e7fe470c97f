"""Where Redis is, how to connect to it, and whether it is one that the fleet can run on."""

import asyncio
import time
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import ConnectionPool, Sentinel
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError

from duplexfleet.errors import SetupError

TIMEOUT_S = 2.0
FAILURES = (RedisError, OSError)  # OSError includes TimeoutError.

_MIN_VERSION = (7, 0)
_STARTUP_PATIENCE_S = 3.0  # Process managers start Redis and its clients at the same moment.


class RedisServer:
    """A source of connections. Time-outs and retries are left to whoever owns each one."""

    def __init__(self, url: str) -> None:
        # Stated in full, because redis-py's defaults differ between its major versions.
        options: dict[str, Any] = {
            "socket_timeout": None,
            "socket_connect_timeout": TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "decode_responses": False,
        }
        self._sentinels: Sentinel | None = None
        try:
            parts = urlsplit(url)
            self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            if parts.scheme in ("redis+sentinel", "rediss+sentinel"):
                self._pool: ConnectionPool = self._sentinel_pool(url, options)
            else:
                self._pool = ConnectionPool.from_url(url, **options)
            self._pool.connection_kwargs.update(options)  # The URL must not override them.
            self.connection()
        except (ValueError, TypeError, RedisError):
            raise SetupError(
                "--redis-url is not valid: use redis://[:PASSWORD@]HOST:PORT[/DB], rediss://..., "
                "unix:///PATH or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE[/DB]"
            ) from None

    def _sentinel_pool(self, url: str, options: dict[str, Any]) -> ConnectionPool:
        parts = urlsplit(url)
        service, _, database = parts.path.strip("/").partition("/")
        if not service:
            raise ValueError("no service name")
        nodes = [urlsplit(f"//{node}") for node in parts.netloc.rpartition("@")[2].split(",")]
        query: dict[str, Any] = dict(parse_qsl(parts.query))
        password = query.pop("sentinel_password", None)
        transport = {"ssl": True, **query} if parts.scheme.startswith("rediss") else query
        self._sentinels = Sentinel(
            [(node.hostname, node.port or 26379) for node in nodes],
            # Short, so that one silent sentinel leaves time to ask the next.
            sentinel_kwargs={**options, **transport, "password": password}
            | {"socket_timeout": TIMEOUT_S / 4, "socket_connect_timeout": TIMEOUT_S / 4},
        )
        return SentinelConnectionPool(
            service,
            self._sentinels,
            db=int(database or 0),
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            **options,
            **transport,
        )

    def connection(self) -> AbstractConnection:
        """A new connection that belongs to the caller, who must `connect` it.

        Left to connect on first use, redis-py 8 would not ask Sentinel where the primary is.
        """
        connection: AbstractConnection = self._pool.make_connection()
        return connection

    def pool(self, max_connections: int) -> ConnectionPool:
        """For a library that manages its own connections. Call it in place of `connection`."""
        self._pool.max_connections = max_connections
        self._pool.connection_kwargs["socket_timeout"] = TIMEOUT_S
        return self._pool

    async def close(self) -> None:
        for sentinel in self._sentinels.sentinels if self._sentinels else ():
            await sentinel.aclose()

    async def check(self) -> None:
        """Raise `SetupError` unless Redis answers and is of a kind that the fleet supports."""
        info = await self._wait_for_info()
        if info.get("cluster_enabled") == "1":
            raise SetupError(
                f"Redis at {self.address} is a Cluster, which cannot run the fleet's scripts: "
                "use a standalone Redis or Sentinel"
            )
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise SetupError(
                f"{self.address} is a Sentinel: give it as redis+sentinel://HOST:PORT/SERVICE"
            )
        version = info["redis_version"]
        if tuple(map(int, version.split(".")[:2])) < _MIN_VERSION:
            raise SetupError(f"Redis at {self.address} is {version}: upgrade it to 7.0 or later")

    async def _wait_for_info(self) -> dict[str, str]:
        give_up_at = time.monotonic() + _STARTUP_PATIENCE_S
        while True:
            connection = self.connection()
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await connection.connect()
                    await connection.send_command("INFO")
                    lines = (await connection.read_response()).decode().splitlines()
                return dict(line.split(":", 1) for line in lines if ":" in line)
            except AuthenticationError:
                raise SetupError(
                    f"Redis at {self.address} refused the credentials: "
                    "give them in --redis-url, as redis://USER:PASSWORD@HOST:PORT"
                ) from None
            except FAILURES as error:
                if time.monotonic() > give_up_at:
                    cause = str(error).rstrip(".") or "no answer"
                    raise SetupError(
                        f"cannot reach Redis at {self.address} ({cause}): start it, correct "
                        "--redis-url, or run `duplexfleet up` without one for a private Redis"
                    ) from None
                await asyncio.sleep(0.1)
            finally:
                await connection.disconnect(nowait=True)
