"""A Live session over WebRTC: its events on the data channel, and its audio beside them."""

from collections.abc import Callable, Iterable, Iterator

from duplexfleet import events, json
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet_gateway.dialects.base import DirectReply, OpenRequest
from duplexfleet_gateway.dialects.calls.webrtc import LOCKSTEP_TERMS
from duplexfleet_gateway.dialects.fields import invalid
from duplexfleet_gateway.dialects.live import config
from duplexfleet_gateway.dialects.live.dialect import START, LiveDialect
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.playout import AudioDue, PlayoutEvent
from duplexfleet_gateway.dialects.values import Value
from duplexfleet_gateway.transports.base import Frame, Handshake

_MAX_ALLOWED_EVENTS = 256


class LiveWebRtcDialect(LiveDialect):
    """Binary frames are the audio of both directions. The playout layer paces the model's.

    The server that creates the session may not trust the browser that holds it. So the session's
    `client.data_channel` may limit the events of either direction. The call's keys for DTLS are in
    its gateway, so it cannot be resumed.
    """

    playout_terms = LOCKSTEP_TERMS

    def __init__(self, session: Value) -> None:
        """Raise `FleetError` if the session object is malformed."""
        super().__init__()
        if declared := session["audio"].or_empty()["format"]:
            raise invalid(declared.path, "left out, since WebRTC negotiates its own format")
        self._asked = config.config_in(session, also_honoured=("client",))
        channel = session["client"].or_empty()["data_channel"].or_empty()
        self._client_events = _allowed_in(channel["allowed_client_events"], Value.name)
        self._server_events = _allowed_in(
            channel["allowed_server_events"], lambda selector: selector["type"].name()
        )

    @property
    def session_id(self) -> str:
        return self._state.id

    def start(self, handshake: Handshake, session_json: bytes | None) -> OpenRequest:
        self._query = options.query_value(handshake.query)
        start = {"type": START, "session": {"instructions": self._asked.persona}}
        return self._open(self._asked, None, json.encode_text(start))

    def decode(self, frame: Frame) -> Iterator[events.Input | DirectReply]:
        if isinstance(frame, bytes):
            yield from self._caller_audio(frame, None)
            return
        for item in super().decode(frame):
            if not isinstance(item, DirectReply) or self._may_send(item.frame):
                yield item

    def encode(self, event: events.Output) -> Iterator[Frame]:
        return filter(self._may_send, super().encode(event))

    def encode_playout(self, event: PlayoutEvent) -> Iterable[Frame]:
        return (event.data,) if isinstance(event, AudioDue) else ()

    def waiting(self, position: int) -> Iterable[Frame]:
        """A caller in line has no answer to its offer yet, and so no channel."""
        return ()

    def moving(self, is_moving: bool) -> Iterable[Frame]:
        return filter(self._may_send, super().moving(is_moving))

    def is_resumable(self, query: object) -> bool:
        return False

    def _inputs(self, message: Value) -> Iterator[events.Input | DirectReply]:
        kind = message["type"].text()
        if kind == "session.input_audio.append":
            reason = "over WebRTC, audio goes in the audio track"
            raise FleetError(Code.INVALID_EVENT, reason, "type")
        # The first `session.start` is this dialect's own, and any other is refused anyway.
        if kind != START and self._client_events is not None and kind not in self._client_events:
            reason = f"{excerpt(kind)} is not among this session's allowed_client_events"
            raise FleetError(Code.INVALID_EVENT, reason, "type")
        return super()._inputs(message)

    def _audio_frames(self, data: bytes) -> Iterable[Frame]:
        return ()

    def _may_send(self, frame: Frame) -> bool:
        return self._server_events is None or json.decode(frame)["type"] in self._server_events


def _allowed_in(allowed: Value, type_in: Callable[[Value], str]) -> frozenset[str] | None:
    """Return None if every event is allowed."""
    if not allowed or allowed.raw == "all":
        return None
    return frozenset(map(type_in, allowed.elements(_MAX_ALLOWED_EVENTS)))
