"""A UDP relay that loses and delays packets, as a bad network would. It needs no privileges."""

import asyncio
import contextlib
import random
import socket
from collections.abc import Iterator
from dataclasses import dataclass

Address = tuple[str, int]

_MAX_DATAGRAM_BYTES = 65_535
_MAX_FLOWS = 256  # Past this many callers, the earliest is forgotten.


@dataclass(frozen=True)
class Impairment:
    """Each packet is lost, or delayed, whatever happened to the others.

    The delay is drawn evenly from nothing to twice `jitter_s`, so packets overtake one another.
    """

    loss_share: float = 0.0
    jitter_s: float = 0.0

    def draw_delay_s(self, rng: random.Random) -> float | None:
        """None stands for a lost packet."""
        is_lost, delay_s = rng.random() < self.loss_share, rng.uniform(0, 2 * self.jitter_s)
        return None if is_lost else delay_s


@dataclass(frozen=True)
class _Flow:
    upstream: socket.socket  # Each caller has its own, so that the target can tell them apart.
    inward_rng: random.Random
    outward_rng: random.Random


class LossyRelay:
    """Passes datagrams between callers and `target`, and impairs them each way.

    It owns its sockets within `listening`. The draws depend only on the seed, on how many callers
    came earlier, and on how many packets the caller has had in that direction.
    """

    def __init__(self, target: Address, seed: int) -> None:
        self._impairment = Impairment()
        self.packets = self.packets_lost = 0
        self._target = target
        self._seeds = random.Random(seed)
        self._flows: dict[Address, _Flow] = {}
        self._loop = asyncio.get_running_loop()

    @property
    def lost_percent(self) -> float:
        """Of the packets in both directions since the impairment was set."""
        return round(100 * self.packets_lost / max(self.packets, 1), 2)

    def set_impairment(self, impairment: Impairment) -> None:
        self._impairment = impairment
        self.packets = self.packets_lost = 0

    @contextlib.contextmanager
    def listening(self, host: str) -> Iterator[Address]:
        with _udp_socket() as front:
            front.bind((host, 0))
            self._loop.add_reader(front.fileno(), self._from_caller, front)
            try:
                yield front.getsockname()
            finally:
                self._loop.remove_reader(front.fileno())
                for caller in list(self._flows):
                    self._forget(caller)

    def _from_caller(self, front: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            data, caller = front.recvfrom(_MAX_DATAGRAM_BYTES)
            flow = self._flows.get(caller) or self._add_flow(front, caller)
            self._pass_on(data, flow.upstream, self._target, flow.inward_rng)

    def _from_target(self, front: socket.socket, caller: Address) -> None:
        flow = self._flows[caller]
        with contextlib.suppress(BlockingIOError, ConnectionRefusedError):
            self._pass_on(flow.upstream.recv(_MAX_DATAGRAM_BYTES), front, caller, flow.outward_rng)

    def _add_flow(self, front: socket.socket, caller: Address) -> _Flow:
        if len(self._flows) >= _MAX_FLOWS:
            self._forget(next(iter(self._flows)))
        rngs = [random.Random(self._seeds.getrandbits(64)) for _ in range(2)]
        self._flows[caller] = flow = _Flow(_udp_socket(), *rngs)
        flow.upstream.connect(self._target)
        self._loop.add_reader(flow.upstream.fileno(), self._from_target, front, caller)
        return flow

    def _forget(self, caller: Address) -> None:
        with self._flows.pop(caller).upstream as upstream:
            self._loop.remove_reader(upstream.fileno())

    def _pass_on(self, data: bytes, via: socket.socket, to: Address, rng: random.Random) -> None:
        self.packets += 1
        if (delay_s := self._impairment.draw_delay_s(rng)) is None:
            self.packets_lost += 1
        else:
            self._loop.call_later(delay_s, _send, data, via, to)


def _udp_socket() -> socket.socket:
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.setblocking(False)
    return udp


def _send(data: bytes, via: socket.socket, to: Address) -> None:
    # The socket may have been closed while the packet waited.
    with contextlib.suppress(OSError):
        via.sendto(data, to)
