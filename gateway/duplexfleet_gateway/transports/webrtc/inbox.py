"""The frames that have come from a WebRTC client, and that its session has not yet taken."""

from collections import deque

from duplexfleet.limits import MIB
from duplexfleet_gateway.transports.base import Frame
from duplexfleet_gateway.transports.webrtc.opus import PCM_BYTES_PER_S

MAX_AUDIO_S = 3
MAX_TEXT_CHARS, MAX_FRAMES = MIB, 1024


class Inbox:
    """Events and audio, in the order of their arrival.

    A microphone cannot be made to wait, so past the bound the oldest audio is dropped. No event is
    ever dropped: whoever puts them in must stop while there is no room.
    """

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque()
        self._audio_bytes = self._text_chars = 0

    def __bool__(self) -> bool:
        return bool(self._frames)

    def has_room_for_text(self) -> bool:
        return self._text_chars < MAX_TEXT_CHARS and len(self._frames) < MAX_FRAMES

    def put_text(self, text: str) -> None:
        self._frames.append(text)
        self._text_chars += len(text)

    def put_audio(self, pcm: bytes) -> float:
        """Return how many seconds of older audio were dropped to make room."""
        self._frames.append(pcm)
        self._audio_bytes += len(pcm)
        dropped_bytes = 0
        while self._audio_bytes - dropped_bytes > MAX_AUDIO_S * PCM_BYTES_PER_S:
            oldest = next(at for at, frame in enumerate(self._frames) if isinstance(frame, bytes))
            dropped_bytes += len(self._frames[oldest])
            del self._frames[oldest]
        self._audio_bytes -= dropped_bytes
        return dropped_bytes / PCM_BYTES_PER_S

    def take(self) -> Frame:
        frame = self._frames.popleft()
        if isinstance(frame, str):
            self._text_chars -= len(frame)
        else:
            self._audio_bytes -= len(frame)
        return frame
