"""The data channel that carries a call's events."""

from collections.abc import Callable

from aiortc import RTCDataChannel

from duplexfleet import json
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB
from duplexfleet_gateway.dialects.openai_style import described, server_event
from duplexfleet_gateway.transports.webrtc.aiortc_internals import SctpSession

MAX_EARLY_BYTES = 256 * KIB
_MAX_UNSENT_BYTES = 256 * KIB
_RETRIEVED = "conversation.item.retrieved"


class EventChannel:
    """The first data channel that the client opens, whatever its label. Others are closed.

    A client may open it late or never, so the first events are kept for it, and those past the
    bound are dropped. `on_closed` is called if the client closes the channel or its association.
    """

    def __init__(
        self,
        sctp: SctpSession,
        max_event_bytes: int,
        on_event: Callable[[str], None],
        on_closed: Callable[[], None],
    ) -> None:
        self._sctp = sctp
        self._max_event_bytes = max_event_bytes
        self._on_event = on_event
        self._on_closed = on_closed
        self._channel: RTCDataChannel | None = None
        self._early: list[str] = []
        self._early_bytes = 0
        sctp.on("datachannel", self._on_opened)

    @property
    def has_room(self) -> bool:
        return self._channel is None or self._channel.bufferedAmount < _MAX_UNSENT_BYTES

    @property
    def is_all_delivered(self) -> bool:
        return not self._early and self._sctp.is_all_acknowledged

    @property
    def is_closing(self) -> bool:
        return self._channel is not None and self._channel.readyState == "closing"

    def send(self, event: str) -> None:
        """An event that is too large for the channel is replaced by an error that says so."""
        event = _without_audio(event)
        if (size_bytes := len(event.encode())) > self._max_event_bytes:
            event = _too_large(size_bytes, self._max_event_bytes)
            size_bytes = len(event)
        if self._channel is None:
            self._early_bytes += size_bytes
            if self._early_bytes <= MAX_EARLY_BYTES:
                self._early.append(event)
        elif self._channel.readyState == "open":
            self._channel.send(event)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def _on_opened(self, channel: RTCDataChannel) -> None:
        if self._channel is not None:
            channel.close()
            return
        self._channel = channel
        channel.on("message", self._on_message)
        channel.on("close", self._on_closed)
        for event in self._early:
            channel.send(event)
        self._early = []

    def _on_message(self, message: str | bytes) -> None:
        # To the session, bytes mean audio. So a binary message is read as text too.
        self._on_event(message if isinstance(message, str) else message.decode(errors="replace"))


def _without_audio(text: str) -> str:
    """Leave the recording out of a retrieved item. A sideband has been sent it whole.

    OpenAI's browser SDK retrieves every turn of the caller's, for its transcript. Four seconds of
    audio would be over a browser's limit, and less would still hold up the events of the answer.
    """
    if _RETRIEVED not in text or (event := json.decode(text))["type"] != _RETRIEVED:
        return text
    for part in event["item"].get("content", ()):
        part.pop("audio", None)
    return json.encode_text(event)


def _too_large(size_bytes: int, max_bytes: int) -> str:
    message = (
        f"an event of {size_bytes} bytes was not sent, because a message on this data channel "
        f"may have at most {max_bytes}: a sideband WebSocket can receive it"
    )
    error = described(FleetError(Code.MESSAGE_TOO_LARGE, message))
    return json.encode_text(server_event("error", error=error))
