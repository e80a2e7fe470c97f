"""What a benchmark's caller says on its route, and which of its frames an answer belongs to."""

import random
import struct
from abc import ABC, abstractmethod

import msgspec
import pybase64
from msgspec import Raw, Struct

from duplexfleet.lockstep import FRAME_SAMPLES

NUMBER = struct.Struct(">I")

_BYTES_PER_MS = 48  # 24 kHz, 16 bits


class Problem(Struct):
    code: str = ""
    message: str = ""


class Message(Problem):
    """Any of the server's."""

    type: str = ""
    data: Raw = Raw()
    frames: int = 0
    error: Problem | None = None
    server_event_seq: int = 0


class Lines(ABC):
    route: str
    query: dict[str, str | None]
    opening = b""
    last_settled = -1  # The latest frame that has been answered or dropped.

    @abstractmethod
    def frame(self, number: int) -> bytes: ...

    @abstractmethod
    def answered(self, message: Message) -> int | None:
        """The number of the frame that this answers, if any."""

    def restart(self) -> None:
        self.last_settled = -1


def noise(seeded: random.Random, frame_ms: int) -> bytes:
    """With a number in front, it has the size of real audio."""
    return seeded.randbytes(frame_ms * _BYTES_PER_MS - NUMBER.size)


class EchoLines(Lines):
    """Only an echo that is intact counts."""

    route = "/v1/mage-vl/duplex"

    def __init__(self, seed: int, frame_ms: int = 80, resume: bool = False) -> None:
        self.query = {"model": "echo", "resume": "1" if resume else None}
        self._samples = noise(random.Random(seed), frame_ms)

    def frame(self, number: int) -> bytes:
        data = pybase64.b64encode(NUMBER.pack(number) + self._samples)
        return b'{"type":"input.append","modality":"audio","data":"%s"}' % data

    def answered(self, message: Message) -> int | None:
        if message.type != "response.delta":
            return None
        data = pybase64.b64decode(memoryview(message.data)[1:-1])
        if data[NUMBER.size :] != self._samples:
            return None
        self.last_settled = int.from_bytes(data[: NUMBER.size])
        return self.last_settled


class LockstepLines(Lines):
    """Each has a persona of its own, so that none is primed from a cache."""

    route = "/v1/realtime"

    def __init__(self, seed: int, model: str) -> None:
        self.query = {"model": model, "duplex": "1", "autostart": "0", "resume": "0"}
        session = {"instructions": f"You are caller {seed}.", "input_audio_format": "pcm16"}
        self.opening = msgspec.json.encode({"type": "session.update", "session": session})
        seeded = random.Random(seed)
        samples = (round(seeded.gauss(0, 3000)) for _ in range(FRAME_SAMPLES))
        audio = pybase64.b64encode(struct.pack(f"<{FRAME_SAMPLES}h", *samples))
        self._frame = b'{"type":"input_audio_buffer.append","audio":"%s"}' % audio

    def frame(self, number: int) -> bytes:
        return self._frame

    def answered(self, message: Message) -> int | None:
        if message.type == "input_audio_buffer.dropped":
            self.last_settled += message.frames
        elif message.type == "response.output_audio.delta":
            self.last_settled += 1
            return self.last_settled
        return None
