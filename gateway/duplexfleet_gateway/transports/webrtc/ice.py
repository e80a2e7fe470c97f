"""ICE-lite (RFC 8445): the gateway answers its clients' checks, and never sends one itself.

So the addresses in an offer are never used. Packets go only where a check has come from that was
signed with the call's password.
"""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from aioice import stun

from duplexfleet_gateway.transports.webrtc.ports import Path

MAX_PATHS_PER_CALL = 32

_LAST_STUN_BYTE = 3  # A packet's first byte tells STUN from DTLS and RTP (RFC 7983).
_REMEMBERED_CHECKS = 256
_ROLE_CONFLICT = 487, "Role Conflict"


class IceSession:
    """One call's credentials, the paths that have proved them, and the path that is in use.

    `on_packet` gets all but STUN from those paths, and returns whether it could authenticate the
    packet. A source address can be forged, so only a packet that has authenticated moves the call
    to another path, or counts as a sign of life.
    """

    def __init__(self) -> None:
        self.username = secrets.token_hex(8)
        self.password = secrets.token_hex(16)
        self.on_packet: Callable[[bytes], bool] = lambda _: False
        self.paths: dict[Path, None] = {}  # The one that was checked longest ago comes first.
        self.selected: Path | None = None
        self.heard_at_s = monotonic()
        self._recent_checks: deque[tuple[bytes, Path]] = deque(maxlen=_REMEMBERED_CHECKS)

    def send(self, packet: bytes) -> None:
        if self.selected is not None:
            self.selected.send(packet)

    def receive(self, path: Path, packet: bytes) -> None:
        if self.on_packet(packet):
            self.selected, self.heard_at_s = path, monotonic()

    def answer(self, path: Path, check: stun.Message) -> bool:
        """Answer a check, and accept its path. If it does not authenticate, only return False."""
        key = self.password.encode()
        if not check.check_message_integrity(key) or self._is_replayed(path, check):
            return False
        self._recent_checks.append((check.transaction_id, path))
        self.paths.pop(path, None)
        self.paths[path] = None
        self.heard_at_s = monotonic()
        if self.selected is None or "USE-CANDIDATE" in check.attributes:
            self.selected = path
        reply = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, check.transaction_id)
        if "ICE-CONTROLLED" in check.attributes:  # A lite agent cannot take the other role.
            reply.message_class, reply.attributes["ERROR-CODE"] = stun.Class.ERROR, _ROLE_CONFLICT
        else:
            reply.attributes["XOR-MAPPED-ADDRESS"] = path.address[:2]
        reply.add_message_integrity(key)
        path.send(bytes(reply))
        return True

    def _is_replayed(self, path: Path, check: stun.Message) -> bool:
        """A client repeats a check only on the same path. On another, it is an onlooker's copy."""
        return any(
            transaction_id == check.transaction_id and earlier_path != path
            for transaction_id, earlier_path in self._recent_checks
        )


class IceAgent:
    """Finds the call that a packet belongs to: a check's by its user name, any other's by its path.

    It owns the paths that have authenticated, and closes them when their call ends. What belongs
    to no call is dropped without a reply.
    """

    def __init__(self) -> None:
        self._by_username: dict[str, IceSession] = {}
        self._by_path: dict[Path, IceSession] = {}

    @contextlib.contextmanager
    def session(self) -> Iterator[IceSession]:
        session = IceSession()
        self._by_username[session.username] = session
        try:
            yield session
        finally:
            del self._by_username[session.username]
            session.selected = None
            for path in list(session.paths):
                self._remove(session, path)

    def on_packet(self, path: Path, packet: bytes) -> bool:
        """Handle a packet, and return whether its path has authenticated."""
        if packet[0] <= _LAST_STUN_BYTE:
            self._on_stun(path, packet)
            return path in self._by_path
        if session := self._by_path.get(path):
            session.receive(path, packet)
        return session is not None

    def _on_stun(self, path: Path, packet: bytes) -> None:
        try:
            check = stun.parse_message(packet)
        except ValueError:
            return
        if (check.message_method, check.message_class) != (stun.Method.BINDING, stun.Class.REQUEST):
            return
        session = self._by_username.get(check.attributes.get("USERNAME", "").partition(":")[0])
        # A path stays with its call. Otherwise one caller could cut another off by forging its
        # address.
        if session and self._by_path.get(path, session) is session and session.answer(path, check):
            self._by_path[path] = session
            if len(session.paths) > MAX_PATHS_PER_CALL:
                self._remove(session, next(p for p in session.paths if p != session.selected))

    def _remove(self, session: IceSession, path: Path) -> None:
        del session.paths[path], self._by_path[path]
        path.close()
