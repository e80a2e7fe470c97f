"""Where Redis is, how to connect to it, and following its primary when that changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import ConnectionPool, Sentinel
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, to_bool
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError, RedisError

from duplexfleet.errors import SetupError
from duplexfleet.plane.redis.cluster import Address, SlotMap
from duplexfleet.plane.redis.keys import CONTROL
from duplexfleet.plane.redis.protocol import ReplyProtocol
from duplexfleet.process.tasks import raise_if_cancelling, running

log = logging.getLogger(__name__)

TIMEOUT_S = 2.0
FAILURES = (RedisError, OSError)  # OSError includes TimeoutError.

_ASK_SENTINEL_S = 0.25
_TLS_CONTEXT_S = 5.0  # After this long, a new connection reads the certificate files again.
_SENTINEL_PORT, _REDIS_PORT = 26379, 6379


class RedisServer:
    """Makes connections to the Redis at one URL. A URL that is not valid raises `SetupError`.

    It owns only its connections to sentinels. Each connection that it makes belongs to the caller,
    who sees to time-outs and retries.

    A failover need not close the connections to the old primary, and most commands still work
    there. So whichever connection first learns of a failover raises `switches`, and the owners of
    all the others then connect again. With `needs_primary`, a connection to a replica fails.

    A cluster is known to be one only after `join_cluster`. Its primary, here, is that of control.
    """

    def __init__(self, url: str, needs_primary: bool = False) -> None:
        # Every option is stated, because redis-py's defaults differ between its major versions.
        options: dict[str, Any] = {
            "socket_timeout": None,
            "socket_connect_timeout": TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "decode_responses": False,
        }
        self.switches = 0
        self.cluster: SlotMap | None = None
        self.seeds: list[Address] = []  # The nodes that a cluster's URL names.
        self._has_switched = asyncio.Event()
        self._needs_primary = needs_primary
        self._sentinels: Sentinel | None = None
        self._primary_address: object = None  # As Sentinel or the cluster last gave it.
        self._tls_context: Any = None
        self._tls_context_until = 0.0
        try:
            parts = urlsplit(url)
            self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            if parts.scheme.startswith("rediss"):
                options["ssl_check_hostname"] = _checks_name(dict(parse_qsl(parts.query)))
            if parts.scheme in ("redis+cluster", "rediss+cluster"):
                self.seeds = _addresses_in(parts.netloc, _REDIS_PORT)
                credentials, at, _ = parts.netloc.rpartition("@")
                scheme = parts.scheme.removesuffix("+cluster")
                url = parts._replace(scheme=scheme, netloc=f"{credentials}{at}node").geturl()
            self._url, self._options = url, options
            self._pool = self._new_pool()
            self.connection()  # This raises for an unknown option in the URL.
        except (ValueError, TypeError, RedisError):
            raise SetupError(
                "--redis-url is not valid: use redis://[:PASSWORD@]HOST:PORT[/DB], rediss://..., "
                "unix:///PATH, redis+sentinel://HOST:PORT,HOST:PORT/SERVICE[/DB] or "
                "redis+cluster://HOST:PORT,HOST:PORT"
            ) from None

    def _new_pool(self) -> ConnectionPool:
        if urlsplit(self._url).scheme in ("redis+sentinel", "rediss+sentinel"):
            pool = self._sentinel_pool(self._url, self._options)
        else:
            pool = ConnectionPool.from_url(self._url, **self._options)
        pool.connection_kwargs.update(self._options)  # The URL must not override them.
        return pool

    def _sentinel_pool(self, url: str, options: dict[str, Any]) -> ConnectionPool:
        parts = urlsplit(url)
        service, _, database = parts.path.strip("/").partition("/")
        if not service:
            raise ValueError("no service name")
        query: dict[str, Any] = dict(parse_qsl(parts.query))
        password = query.pop("sentinel_password", None)
        transport = {"ssl": True, **query} if parts.scheme.startswith("rediss") else query
        self._sentinels = self._sentinels or Sentinel(
            _addresses_in(parts.netloc, _SENTINEL_PORT),
            # These are short, so that one silent sentinel leaves time to ask the next.
            sentinel_kwargs={**transport, **options, "password": password}
            | {"socket_timeout": TIMEOUT_S / 4, "socket_connect_timeout": TIMEOUT_S / 4},
        )
        return SentinelConnectionPool(
            service,
            self._sentinels,
            db=int(database or 0),
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            **transport | options,
        )

    def connection(self, address: Address | None = None) -> AbstractConnection:
        """A new connection that belongs to the caller, who must pass it to `connect`."""
        connection: AbstractConnection = self._pool.make_connection()
        if address and isinstance(connection, Connection):
            connection.host, connection.port = address
        if isinstance(connection, SSLConnection):
            self._share_tls_context(connection)
        return connection

    def _share_tls_context(self, connection: SSLConnection) -> None:
        """redis-py 5 loads the system's certificates for each connection, on the event loop.

        That takes some 25 ms, and a node that is away is tried dozens of times a second. So one
        node's death would hold up the calls on all the others.
        """
        if (now := time.monotonic()) >= self._tls_context_until:
            self._tls_context = connection.ssl_context
            self._tls_context_until = now + _TLS_CONTEXT_S
        connection.ssl_context = self._tls_context

    async def connect(self, connection: AbstractConnection) -> None:
        """Left to connect on first use, redis-py 8 would not ask Sentinel where the primary is."""
        await connection.connect()
        self._note_primary_address()
        if self._needs_primary and not self.cluster:
            # ROLE would say the same, but ACLs count it as an administrator's command.
            await connection.send_command("INFO")
            info = await connection.read_response()
            if b"role:slave" in info and b"cluster_enabled:1" not in info:
                raise ReadOnlyError("the server is a replica")

    async def open(
        self,
        address: Address | None,
        on_reply: Callable[[Any], None],
        on_lost: Callable[[Exception], None],
    ) -> ReplyProtocol:
        """Connect to a cluster's node or, with no `address`, to the primary."""
        connection = self.connection(address)
        try:
            await self.connect(connection)
            raise_if_cancelling()
            return ReplyProtocol(connection, on_reply, on_lost)
        finally:
            await connection.disconnect(nowait=True)

    def pool(self, max_connections: int) -> ConnectionPool:
        """A pool of the caller's own, for a library that manages its connections.

        After a switch, each connection goes to the new primary from its next command on.
        """
        pool = self._new_pool()
        pool.max_connections = max_connections
        pool.connection_kwargs["socket_timeout"] = TIMEOUT_S
        pool.connection_class = _following_primary(pool.connection_class, self)
        return pool

    async def join_cluster(self, node: AbstractConnection) -> None:
        """Read the slot map from the cluster that `node` has reached, or raise `SetupError`."""
        if not isinstance(node, Connection):
            raise SetupError(f"{self.address} is a node of a cluster: give its host and port")
        seeds = dict.fromkeys([(node.host, node.port), *self.seeds])
        self.cluster = SlotMap(seeds, self._ask_for_slots, self._note_primary_address)
        if not await self.cluster.refresh():
            raise SetupError(
                f"the cluster at {self.address} does not answer CLUSTER SLOTS: "
                "use the ACL in docs/redis.md"
            )
        if not self.cluster.primaries:
            raise SetupError(
                f"the cluster at {self.address} has no slots: run `redis-cli --cluster create`"
            )

    async def _ask_for_slots(self, address: Address) -> Any:
        connection = self.connection(address)
        try:
            # This is short, so that one silent node leaves time to ask the next.
            async with asyncio.timeout(TIMEOUT_S / 2):
                await connection.connect()
                await connection.send_command("CLUSTER", "SLOTS")
                return await connection.read_response()
        finally:
            await connection.disconnect(nowait=True)

    def switch_primary(self) -> None:
        """Have every connection made again, because the server that they reach is outdated."""
        log.warning("Redis has a new primary; connecting again")
        self.switches += 1
        self._has_switched.set()
        self._has_switched = asyncio.Event()

    async def wait_for_switch(self, known_switches: int) -> None:
        if self.switches == known_switches:
            await self._has_switched.wait()

    async def ask_sentinel(self) -> None:
        """Switch if Sentinel names a new primary. If no Sentinel answers, nothing changes."""
        if isinstance(self._pool, SentinelConnectionPool):
            with contextlib.suppress(*FAILURES):
                await self._pool.get_master_address()
            self._note_primary_address()

    @contextlib.asynccontextmanager
    async def following_primaries(self) -> AsyncIterator[None]:
        """Keep asking Sentinel or the cluster, if there is one, while the block runs.

        After a planned switch, the old primary takes writes until Sentinel demotes it, some ten
        seconds later. Those writes are lost, and no error shows that.
        """
        async with running(self.cluster.run() if self.cluster else self._keep_asking_sentinel()):
            yield

    async def aclose(self) -> None:
        for sentinel in self._sentinels.sentinels if self._sentinels else ():
            await sentinel.aclose()

    async def _keep_asking_sentinel(self) -> None:
        while self._sentinels:
            await asyncio.sleep(_ASK_SENTINEL_S)
            await self.ask_sentinel()
            raise_if_cancelling()

    def _note_primary_address(self) -> None:
        known = self._primary_address
        if self.cluster:
            self._primary_address = self.cluster.owner(CONTROL)
        elif isinstance(self._pool, SentinelConnectionPool):
            self._primary_address = self._pool.master_address
        if known is not None and known != self._primary_address:
            self.switch_primary()


def _following_primary(connection_class: Any, server: RedisServer) -> Any:
    class PrimaryConnection(connection_class):  # type: ignore[misc]  # It depends on the URL.
        _known_switches = server.switches

        async def connect(self) -> None:
            """A pool calls this whenever it hands the connection out, so nobody else is using it.

            That is the only safe moment to close a connection to an old primary.
            """
            if self._known_switches != server.switches:
                self._known_switches = server.switches
                await self.disconnect(nowait=True)
            if server.cluster:
                self.host, self.port = server.cluster.owner(CONTROL)
            await super().connect()

    return PrimaryConnection


def _addresses_in(netloc: str, default_port: int) -> list[Address]:
    nodes = [urlsplit(f"//{node}") for node in netloc.rpartition("@")[2].split(",")]
    if not all(node.hostname for node in nodes):
        raise ValueError("a node has no host")
    return [(node.hostname or "", node.port or default_port) for node in nodes]


def _checks_name(query: dict[str, str]) -> bool:
    """Whether a certificate must name the host. By itself, redis-py 5 accepts any name."""
    if query.get("ssl_cert_reqs") == "none":
        return False
    return to_bool(query.get("ssl_check_hostname")) is not False
