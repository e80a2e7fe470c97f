"""The backend that runs a user's hooks, in whatever form they come and answer."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from typing import Any

import msgspec

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import Content, Custom, Text, Visual
from duplexfleet_workers.models.vision.hooks import Hook, HookSession, VisionHooks, Window
from duplexfleet_workers.models.vision.viewer import Backend, Decision, Viewer
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

HOOK_TIMEOUT_S = 120.0

_END = object()
_STATE_DECODER = msgspec.msgpack.Decoder(dict[str, Any])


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
