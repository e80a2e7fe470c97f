"""What the vision adapter needs of a backend: SmolVLM2, Mage-VL or a user's hooks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Content, Visual
from duplexfleet_workers.runtime.session import Session

WindowT = TypeVar("WindowT")


@dataclass(frozen=True)
class Decision:
    """A gate's verdict. A session speaks at most once for each `event_id`."""

    should_respond: bool
    text: str = ""
    event_id: str | None = None
    score: float | None = None
    reason: str = ""


class Viewer(ABC, Generic[WindowT]):
    """One session's view of the video. Windows are always given oldest first."""

    window_size: int
    max_waiting_windows = 64
    output_modality = "text"
    # A gate that opens at every cut would never let a slow model end a sentence. Such a gate is
    # not asked while the model speaks; any other may replace a remark with a newer one.
    waits_its_turn = False

    @abstractmethod
    async def prepare(self, visual: Visual) -> WindowT:
        """Decode and check a window, without the model. Raises `FleetError` for bad media."""

    @abstractmethod
    async def gate(self, windows: Sequence[WindowT]) -> Decision: ...

    @abstractmethod
    def generate(
        self, windows: Sequence[WindowT], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        """Answer `question` or, without one, remark on what opened the gate."""

    async def on_playback_ack(self, cursor: int) -> None: ...

    async def on_cancel(self) -> None: ...

    async def close(self) -> None: ...

    def checkpoint(self) -> bytes:
        """Whatever the gate remembers beyond the windows."""
        return b""

    async def restore(self, state: bytes) -> None:
        """Called after the windows have been prepared again."""


class Backend(ABC):
    """What all sessions share."""

    model_id: str
    description: str
    default_slots: int

    async def warm_up(self) -> None: ...

    @abstractmethod
    async def open(self, session: Session) -> Viewer[Any]: ...


def media_of(visual: Visual) -> bytes:
    if not visual.media:
        field = f"data.{visual.modality}_base64"
        raise FleetError(Code.INVALID_EVENT, f"{field} is missing or empty", field)
    return visual.media
