"""What a user's own hooks are and get, with the contract of vLLM-Omni's `MageVLDuplexAdapter`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import pybase64
from PIL import Image

from duplexfleet.events import Visual
from duplexfleet.media.clips import open_clip
from duplexfleet.media.pictures import decode_picture

Hook = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class VisionHooks:
    """Each hook may be a plain function, which runs on a thread, or an async one."""

    gate: Hook | None = None
    generate: Hook | None = None
    window_size: int | None = None  # By default, --window-size.
    max_windows: int = 64  # That may wait for the gate.
    output_modality: str = "text"
    on_playback_ack: Hook | None = None
    on_barge_in: Hook | None = None
    on_close: Hook | None = None

    def __post_init__(self) -> None:
        if not 1 <= (1 if self.window_size is None else self.window_size) <= self.max_windows:
            raise ValueError("window_size must be between 1 and max_windows")


@dataclass
class HookSession:
    session_id: str
    playback_cursor: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # The hooks' own, for this session.


@dataclass(frozen=True)
class OutputChunk:
    modality: str
    data: Any  # Any JSON value. Bytes are sent as base64.


class Window:
    """One window as the client sent it. `media` is its file, unchecked, if it had one."""

    def __init__(self, visual: Visual) -> None:
        self.modality = visual.modality
        self.media = visual.media
        self.kind = visual.kind or visual.modality
        self.segment_id = visual.segment_id
        self.pts_ms = visual.pts_ms
        self.duration_ms = visual.duration_ms
        metadata = msgspec.json.decode(visual.metadata_json) or {}
        self.metadata = metadata if isinstance(metadata, dict) else {"metadata": metadata}
        self._payload = msgspec.json.decode(visual.payload_json)

    @cached_property
    def data(self) -> Any:
        if self.media is None:
            return self._payload
        rest = self._payload if isinstance(self._payload, dict) else {}
        return {f"{self.modality}_base64": pybase64.b64encode_as_string(self.media)} | rest

    def last_picture(self) -> Image.Image:
        """Decode the image, or the clip's last frame, within the fleet's limits. It blocks."""
        if self.modality == "image":
            return decode_picture(self.media or b"")
        with open_clip(self.media or b"") as clip:
            return next(clip.frames([len(clip) - 1]))
