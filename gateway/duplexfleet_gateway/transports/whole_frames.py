"""Reading and writing the commonest WebSocket frame: a whole message, with no extension.

The websockets package is right for every frame, and its generality is a seventh of what a busy
gateway spends. So these functions take the plain case, and leave any other to it. No I/O here.
"""

import struct

from websockets.frames import apply_mask  # type: ignore[attr-defined]  # In C, where it is built.

from duplexfleet_gateway.transports.base import Frame

# RFC 6455, section 5.2. The first byte has the FIN bit and the opcode. The second has the mask bit,
# and the length or the way in which it follows.
_TEXT, _BINARY = 0x81, 0x82
_MASKED, _LENGTH_IN_2_BYTES, _LENGTH_IN_8_BYTES = 0x80, 126, 127
_MASK_BYTES = 4


def read_whole_frames(data: bytes, max_bytes: int) -> list[Frame] | None:
    """Return the messages in `data`, if it is only a client's whole, valid frames under 64 KiB."""
    frames: list[Frame] = []
    start, size = 0, len(data)
    while start + 2 + _MASK_BYTES <= size:
        kind, length, mask_at = data[start], data[start + 1] - _MASKED, start + 2
        if kind not in (_TEXT, _BINARY) or not 0 <= length < _LENGTH_IN_8_BYTES:
            return None
        if length == _LENGTH_IN_2_BYTES:
            length, mask_at = data[mask_at] << 8 | data[mask_at + 1], mask_at + 2
        payload_at = mask_at + _MASK_BYTES
        start = payload_at + length
        if start > size or length > max_bytes:
            return None
        payload = apply_mask(data[payload_at:start], data[mask_at:payload_at])
        try:
            frames.append(payload.decode() if kind == _TEXT else payload)
        except UnicodeDecodeError:
            return None
    return frames if start == size else None


def write_whole_frame(frame: Frame) -> bytes:
    """A server's frame, which has no mask."""
    kind, payload = (_TEXT, frame.encode()) if isinstance(frame, str) else (_BINARY, frame)
    if (length := len(payload)) < _LENGTH_IN_2_BYTES:
        return struct.pack(">BB", kind, length) + payload
    if length < 2**16:
        return struct.pack(">BBH", kind, _LENGTH_IN_2_BYTES, length) + payload
    return struct.pack(">BBQ", kind, _LENGTH_IN_8_BYTES, length) + payload
