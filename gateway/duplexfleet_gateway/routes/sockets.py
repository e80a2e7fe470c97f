"""The WebSocket routes. Each checks the caller, accepts the socket and chooses a dialect.

Their docstrings are their lines in the OpenAPI document.
"""

from fastapi import APIRouter, WebSocket

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.fleet import RedisUnavailableError
from duplexfleet_gateway.dialects.base import Dialect
from duplexfleet_gateway.dialects.live.dialect import LiveDialect
from duplexfleet_gateway.dialects.live.unserved import UnservedLiveDialect
from duplexfleet_gateway.dialects.lockstep.moshi import MoshiDialect
from duplexfleet_gateway.dialects.lockstep.omni import OmniDialect, asks_for_duplex
from duplexfleet_gateway.dialects.lockstep.pcm import PcmDialect
from duplexfleet_gateway.dialects.mage_vl.dialect import MageVLDialect
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.video.dialect import VideoDialect
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.session.newcomers import too_many_newcomers
from duplexfleet_gateway.transports.websocket import (
    WebSocketTransport,
    handshake_of,
    protocol_of,
)


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/mage-vl/duplex")
    async def mage_vl_duplex(socket: WebSocket) -> None:
        """A vision model watches a stream, in Mage-VL's protocol."""
        await _serve(gateway, socket, MageVLDialect())

    @router.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        """A voice call, in OpenAI's or vLLM's protocol; or a lockstep call, in vLLM-Omni's.
        With `?call_id=`, it is a sideband to a WebRTC call."""
        if "call_id" in socket.query_params:
            dialect = RealtimeDialect(gateway.settings.audio_event_names)
            await _serve(gateway, socket, dialect, is_sideband=True)
        elif asks_for_duplex(socket.query_params):
            await _serve(gateway, socket, OmniDialect())
        else:
            await _serve(gateway, socket, RealtimeDialect(gateway.settings.audio_event_names))

    @router.websocket("/v1/duplex")
    async def duplex(socket: WebSocket) -> None:
        """A lockstep call, in vLLM-Omni's protocol. It is the same as `/v1/realtime?duplex=1`."""
        await _serve(gateway, socket, OmniDialect())

    @router.websocket("/v1/realtime/video")
    async def video(socket: WebSocket) -> None:
        """A video that is generated while it is steered."""
        await _serve(gateway, socket, VideoDialect(gateway.settings))

    @router.websocket("/api/chat")
    async def chat(socket: WebSocket) -> None:
        """A lockstep call, in Moshi's protocol."""
        await _serve(gateway, socket, MoshiDialect())

    @router.websocket("/v1/audio/duplex")
    async def audio_duplex(socket: WebSocket) -> None:
        """A lockstep call, in plain PCM."""
        await _serve(gateway, socket, PcmDialect())

    @router.websocket("/v1/live/sessions")
    async def live(socket: WebSocket) -> None:
        """A lockstep call, in OpenAI's Live protocol."""
        await _serve(gateway, socket, LiveDialect())

    @router.websocket("/v1/live/sessions/{session_id}/{action}")
    async def live_action(socket: WebSocket, action: str) -> None:
        """A fork of a Live session, or a sideband to one. Both are refused with `not_found`."""
        await _serve(gateway, socket, UnservedLiveDialect(action))

    return router


async def _serve(
    gateway: Gateway, socket: WebSocket, dialect: Dialect, is_sideband: bool = False
) -> None:
    handshake, protocol = handshake_of(socket), protocol_of(socket)
    is_one_too_many = gateway.newcomers.is_full(is_resuming="resume_token" in handshake.query)
    with gateway.newcomers.arrival(protocol) as newcomer:

        async def refuse(error: FleetError) -> None:
            # The credential may be good. An error event says to try again; a 403 would not.
            transport = await WebSocketTransport.accept(socket, protocol)
            await gateway.refuse(transport, handshake, dialect, newcomer, error)

        if is_one_too_many:
            await refuse(too_many_newcomers())
            return
        try:
            caller = await gateway.authenticator.caller_of(socket)
        except RedisUnavailableError as error:
            await refuse(error)
            return
        # A client secret is in a browser's hands, and a sideband is for the browser's server.
        if caller is None or (is_sideband and caller.secret_digest):
            gateway.metrics.refused(Code.UNAUTHORIZED)
            await socket.close(4401, "unauthorized")  # The client sees HTTP 403, and not this code.
            return
        transport = await WebSocketTransport.accept(socket, protocol)
        serve = gateway.serve_sideband if is_sideband else gateway.serve
        await serve(transport, handshake, dialect, newcomer, caller)
