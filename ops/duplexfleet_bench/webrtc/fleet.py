"""A fleet that takes WebRTC calls. This module loads without the `webrtc` extra."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Sequence

from duplexfleet.errors import MissingExtraError
from duplexfleet_bench.harness import overloadable_worker
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.launch import kinds
from duplexfleet_ops.launch.fleet import FleetPlan, LocalFleet
from duplexfleet_ops.launch.kinds import Kind


def require_extra() -> None:
    if not importlib.util.find_spec("aiortc"):
        raise MissingExtraError("webrtc")


def mirror_kind() -> Kind:
    return kinds.resolve("lockstep", {"adapter": f"{__package__}.mirror:Mirror"})


@contextlib.asynccontextmanager
async def media_fleet(
    workers: Sequence[Kind], slots: int, media_port: int, announced: str
) -> AsyncIterator[LocalFleet]:
    """A private Redis, a gateway and a worker of each kind. Callers send media to `announced`."""
    gateway = GatewaySettings(port=0, webrtc_port=media_port, webrtc_address=announced)
    fleet = LocalFleet(FleetPlan(gateway, overloadable_worker(slots), workers))
    async with fleet.started():
        yield fleet
