"""The socket on which Twilio carries a call's audio.

Twilio drops a stream URL's query and cannot set a header, so the credentials come in its `start`
message. They are read here, before the connection is served like any other.
"""

import asyncio
import contextlib
import hmac
import logging

from fastapi import WebSocket

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.fleet import Caller
from duplexfleet.plane.session import session_of_token
from duplexfleet.process.tasks import first_of
from duplexfleet_gateway.dialects.base import REFUSED
from duplexfleet_gateway.dialects.calls.twilio import (
    MAX_MESSAGE_BYTES,
    StreamStart,
    TwilioDialect,
    start_in,
)
from duplexfleet_gateway.dialects.lockstep.call import KIND as LOCKSTEP
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.values import object_in
from duplexfleet_gateway.routes.twilio import signatures
from duplexfleet_gateway.routes.twilio.webhook import STREAM_PATH, auth_token_of
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.transports.base import ClientGoneError, Handshake, Transport, check_size
from duplexfleet_gateway.transports.websocket import WebSocketTransport, protocol_of

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 10.0
_CLOSE_TIMEOUT_S = 1.0


async def serve(gateway: Gateway, socket: WebSocket) -> None:
    protocol = protocol_of(socket)
    with gateway.newcomers.arrival(protocol) as newcomer, contextlib.suppress(ClientGoneError):
        transport = await WebSocketTransport.accept(socket, protocol)
        try:
            newcomer.on_opening()
            start = await first_of(_receive_start(transport), newcomer.refuse_if_evicted())
            newcomer.on_checking()
            caller, token = await _identify(gateway, start)
            handshake, dialect = await _call_of(gateway, start, caller, token)
        except FleetError as refusal:
            log.info("refused a caller on %s: %s", STREAM_PATH, refusal.code)
            gateway.metrics.refused(refusal.code)
            newcomer.on_refused()
            await first_of(transport.close(REFUSED, refusal.code), asyncio.sleep(_CLOSE_TIMEOUT_S))
            return
        await gateway.serve(transport, handshake, dialect, newcomer, caller)


async def _receive_start(transport: Transport) -> StreamStart:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_TIMEOUT_S):
            for _ in ("connected", "start"):
                check_size(frame := await transport.receive(), MAX_MESSAGE_BYTES)
                if start := start_in(frame):
                    return start
    raise FleetError(Code.CONFIG_TIMEOUT, "the stream did not begin with a `start` message")


async def _identify(gateway: Gateway, start: StreamStart) -> tuple[Caller, str]:
    """The token shows that the webhook has answered this very call. The secret says whose call it
    is and with what settings, and soon expires."""
    token, secret = (start.parameters[name].text(default="") for name in ("token", "secret"))
    expected = signatures.resume_token(
        auth_token_of(gateway), start.call_id, session_of_token(token)
    )
    if hmac.compare_digest(token.encode(), expected.encode()):
        caller = await gateway.fleet.credentials.identify(secret, gateway.authenticator.token)
        if caller and caller.secret_digest:
            return caller, token
    raise FleetError(Code.UNAUTHORIZED, "the stream's parameters are not the webhook's")


async def _call_of(
    gateway: Gateway, start: StreamStart, caller: Caller, token: str
) -> tuple[Handshake, TwilioDialect]:
    settings = object_in(caller.session_json)
    model = names.fleet_model(settings["model"].text(default=""))
    if session := await gateway.fleet.sessions.read(session_of_token(token)):
        kind = session.kind
        handshake = Handshake(STREAM_PATH, {"resume_token": token, "last_seq": "0"})
    else:
        kind = await gateway.fleet.workers.kind_of(model, caller)
        handshake = Handshake(STREAM_PATH, new_resume_token=token)
    return handshake, TwilioDialect(start, model, kind == LOCKSTEP, settings)
