"""A user's own `gate` and `generate`, with the contract of vLLM-Omni's `MageVLDuplexAdapter`."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import pybase64
from PIL import Image

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import Content, Custom, Text, Visual
from duplexfleet.media.clips import open_clip
from duplexfleet.media.pictures import decode_picture
from duplexfleet_workers.models.vision.viewer import Backend, Decision, Viewer
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

HOOK_TIMEOUT_S = 120.0

Hook = Callable[..., Any]
_END = object()
_STATE_DECODER = msgspec.msgpack.Decoder(dict[str, Any])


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


def _as_hooks(target: object) -> VisionHooks | None:
    """Take any object that has the hooks as attributes, so a module or an instance will do."""
    if isinstance(target, VisionHooks):
        return target
    if isinstance(target, type) or not (hasattr(target, "gate") or hasattr(target, "generate")):
        return None
    names = [name for name in VisionHooks.__annotations__ if hasattr(target, name)]
    return VisionHooks(**{name: getattr(target, name) for name in names})


class HookBackend(Backend):
    """`target` is one set of hooks for all sessions, or a factory that makes a set for each."""

    description = "Custom gate and generate hooks."
    default_slots = 32

    def __init__(self, target: object, model_id: str, window_size: int) -> None:
        self.model_id = model_id
        self._target = target
        self._shared = _as_hooks(target)
        self._window_size = window_size
        if self._shared is None and not callable(target):
            raise SetupError("--adapter must name VisionHooks, a factory of them, or a model class")

    async def open(self, session: Session) -> Viewer[Window]:
        hooks = self._shared or _as_hooks(await _call(session, self._target))
        if hooks is None:
            raise TypeError("the --adapter factory must return VisionHooks")
        return HookViewer(session, hooks, self._window_size)


class HookViewer(Viewer[Window]):
    def __init__(self, session: Session, hooks: VisionHooks, default_window_size: int) -> None:
        self.window_size = hooks.window_size or default_window_size
        self.max_waiting_windows = hooks.max_windows
        self.output_modality = hooks.output_modality
        self._session = session
        self._hooks = hooks
        self._handle = HookSession(session.id)
        self._state_before_gate: bytes | None = None  # Only while the gate runs.
        self._has_warned = False

    async def prepare(self, visual: Visual) -> Window:
        try:
            return await self._session.run_blocking(Window, visual)
        except (msgspec.DecodeError, RecursionError) as error:
            raise FleetError(Code.INVALID_EVENT, f"data cannot be read: {error}", "data") from None

    async def gate(self, windows: Sequence[Window]) -> Decision:
        # A move asks again, and a gate that had already noted the change would then stay shut.
        self._state_before_gate = self._stored_state()
        try:
            return _as_decision(await self._run(self._hooks.gate, windows))
        finally:
            self._state_before_gate = None

    async def generate(
        self, windows: Sequence[Window], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        result: Any
        if self._hooks.generate is None:
            result = decision.text if decision else None
        else:
            result = await self._run(self._hooks.generate, windows, question, decision)
        if isinstance(result, str | bytes) or hasattr(result, "modality"):
            result = [result] if result else []
        async with contextlib.aclosing(self._iterate(result or ())) as chunks:
            async for chunk in chunks:
                yield _as_content(chunk, self.output_modality)

    async def on_playback_ack(self, cursor: int) -> None:
        self._handle.playback_cursor = cursor
        await self._run(self._hooks.on_playback_ack, cursor)

    async def on_cancel(self) -> None:
        await self._run(self._hooks.on_barge_in)

    async def close(self) -> None:
        await self._run(self._hooks.on_close)

    def checkpoint(self) -> bytes:
        state = self._state_before_gate or self._stored_state()
        stored = {"session_id": self._session.id, "playback_cursor": self._handle.playback_cursor}
        return msgspec.msgpack.encode(stored | {"state": msgspec.Raw(state)})

    async def restore(self, state: bytes) -> None:
        self._handle = msgspec.msgpack.decode(state, type=HookSession)

    async def _run(self, hook: Hook | None, *args: object) -> Any:
        return None if hook is None else await _call(self._session, hook, self._handle, *args)

    def _stored_state(self) -> bytes:
        """All of it or nothing: hooks can cope with an empty state, since they began with one."""
        encode, state = msgspec.msgpack.encode, self._handle.state
        with contextlib.suppress(Exception):
            stored = encode(state)
            # A set would come back as a list. But a hook's thread may just have changed the state.
            if _STATE_DECODER.decode(stored) == state or encode(state) != stored:
                return stored
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "session %s: the hooks' state will not survive a move: it may hold only dicts, "
                "lists, strings, bytes, numbers, booleans and None",
                self._session.id,
            )
        return encode({})

    async def _iterate(self, chunks: Any) -> AsyncGenerator[Any, None]:
        is_async = isinstance(chunks, AsyncIterable)
        iterator = aiter(chunks) if is_async else iter(chunks)

        async def next_async() -> Any:
            return await anext(iterator, _END)

        step = next_async if is_async else lambda: next(iterator, _END)
        try:
            while (chunk := await _call(self._session, step)) is not _END:
                yield chunk
        finally:
            if inspect.isasyncgen(iterator):
                await iterator.aclose()
            elif inspect.isgenerator(iterator):
                with contextlib.suppress(ValueError):  # Still running; it closes when dropped.
                    await self._session.run_blocking(iterator.close)


async def _call(session: Session, hook: Any, *args: object) -> Any:
    async with asyncio.timeout(HOOK_TIMEOUT_S):
        if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
            result = hook(*args)
        else:
            result = await session.run_blocking(hook, *args)
        return await result if inspect.isawaitable(result) else result


def _as_decision(result: Any) -> Decision:
    if isinstance(result, str):
        return Decision(bool(result.strip()), result.strip())
    if hasattr(result, "should_respond"):
        result = {name: getattr(result, name, None) for name in Decision.__annotations__}
    if not isinstance(result, Mapping):
        return Decision(bool(result))
    opens = next((result[key] for key in ("should_respond", "respond", "open") if key in result), 0)
    event_id, score = result.get("event_id"), result.get("score")
    return Decision(
        bool(opens),
        str(result.get("text") or ""),
        None if event_id is None else str(event_id),
        None if score is None else float(score),
        str(result.get("reason") or ""),
    )


def _as_content(chunk: Any, default_modality: str) -> Content:
    modality, data = default_modality, chunk
    if hasattr(chunk, "modality"):
        modality, data = str(chunk.modality), chunk.data
    if modality == "text" and isinstance(data, str):
        return Text(data)
    return Custom(modality, data)
