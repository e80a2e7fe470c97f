"""One socket to one Redis server, on which all waiting commands go out together."""

import asyncio
import time
from collections import deque
from typing import Any

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ReadOnlyError

from duplexfleet.plane.redis.cluster import Address
from duplexfleet.plane.redis.protocol import ReplyProtocol
from duplexfleet.plane.redis.server import FAILURES, TIMEOUT_S, RedisServer

_Command = tuple[bytes, asyncio.Future[Any]]

_LOW_PRIORITY_PER_BATCH = 64


class Pipeline:
    """Sends one batch of commands at a time, and gives each caller its own reply.

    It owns one socket, which `run` opens whenever a command needs it. `address` is that of a
    cluster's node, or None for the primary that the server's URL leads to. A caller that is
    cancelled abandons its future and nothing else, so its reply can never be taken for another's.

    A future never raises: its result is the exception if Redis refused the command, or did not
    answer within `TIMEOUT_S`. The command may have run even so. It is also sent a second time if
    its socket turns out to have been cut. So every command must be safe to repeat.
    """

    def __init__(self, server: RedisServer, address: Address | None) -> None:
        self._server, self._address = server, address
        self._known_switches = server.switches
        self._protocol: ReplyProtocol | None = None
        self._is_socket_new = False  # It has not yet carried a whole batch.
        self._needs_socket = asyncio.Event()
        self._has_stopped = False
        self._waiting: deque[_Command] = deque()
        self._waiting_behind: deque[_Command] = deque()
        self._unanswered: deque[_Command] = deque()
        self._answers_due_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, command: bytes, is_low_priority: bool = False) -> asyncio.Future[Any]:
        """Only a few commands of low priority go into each batch, behind the others."""
        reply = asyncio.get_running_loop().create_future()
        if self._has_stopped:
            reply.set_result(_stopped())
            return reply
        (self._waiting_behind if is_low_priority else self._waiting).append((command, reply))
        if not self._unanswered:
            self._send_batch()
        return reply

    async def run(self) -> None:
        try:
            while True:
                await self._needs_socket.wait()
                await self._connect()
        finally:
            # Whoever still tidies up, as a session that leaves does, must not wait for ever.
            self._has_stopped = True
            self._close()
            for commands in self._unanswered, self._waiting, self._waiting_behind:
                _fail_all(commands, _stopped())

    async def _connect(self) -> None:
        self._known_switches = self._server.switches
        try:
            async with asyncio.timeout(TIMEOUT_S):
                self._protocol = await self._server.open(
                    self._address, self._on_reply, self._on_failure
                )
        except FAILURES as error:
            self._needs_socket.clear()
            _fail_all(self._waiting, error)
            _fail_all(self._waiting_behind, error)
        else:
            self._needs_socket.clear()
            self._is_socket_new = True
            self._send_batch()

    def _send_batch(self) -> None:
        if self._address is None and self._known_switches != self._server.switches:
            self._close()
        if not (self._waiting or self._waiting_behind):
            return
        if self._protocol is None:
            self._needs_socket.set()
            return
        batch, behind = self._waiting, self._waiting_behind
        self._unanswered, self._waiting = batch, self._unanswered
        for _ in range(min(_LOW_PRIORITY_PER_BATCH, len(behind))):
            batch.append(behind.popleft())
        self._answers_due_at = time.monotonic() + TIMEOUT_S
        if self._timer is None:
            self._check_deadline()
        self._protocol.send(b"".join([command for command, _ in batch]))

    def _on_reply(self, reply: Any) -> None:
        # A server says these when it has become a replica, is loading its data, or is too full of
        # clients. Each is a reason to connect again.
        if isinstance(reply, ReadOnlyError | RedisConnectionError):
            self._on_failure(reply)
        elif self._unanswered:
            _, future = self._unanswered.popleft()
            if not future.done():
                future.set_result(reply)
            if not self._unanswered:
                self._is_socket_new = False
                self._send_batch()

    def _check_deadline(self) -> None:
        """One timer serves many batches, because setting one for each would cost every frame."""
        self._timer = None
        if not self._unanswered:
            return
        if (left_s := self._answers_due_at - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left_s, self._check_deadline)
        else:
            self._on_failure(TimeoutError())

    def _on_failure(self, error: Exception) -> None:
        self._close()
        is_first_to_know = not self._is_socket_new and self._known_switches == self._server.switches
        if isinstance(error, ReadOnlyError) and is_first_to_know and self._address is None:
            self._server.switch_primary()
        # An old socket may have been cut while it was idle, so a new one is tried. If a new one
        # fails, or any one times out, Redis itself is the trouble.
        if self._is_socket_new or isinstance(error, TimeoutError):
            _fail_all(self._unanswered, error)
        self._waiting.extendleft(reversed(self._unanswered))
        self._unanswered.clear()
        self._send_batch()

    def _close(self) -> None:
        if self._protocol is not None:
            self._protocol.close()
        if self._timer is not None:
            self._timer.cancel()
        self._protocol = self._timer = None


def _stopped() -> Exception:
    return RedisConnectionError("this process has closed its connection")


def _fail_all(commands: deque[_Command], error: Exception) -> None:
    for _, future in commands:
        if not future.done():
            future.set_result(error)
    commands.clear()
