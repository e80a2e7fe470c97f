"""The echo model, with the failures that can only come from inside a worker."""

import asyncio
import os
import signal
import threading
from collections.abc import Sequence

from duplexfleet.events import Input, Text
from duplexfleet_workers.models.echo.model import EchoAdapter, EchoModel
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.seam import Adapter
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings

# Signals to a worker.
STICK = signal.SIGUSR1  # Begin a step that does not end by itself.
WAKE = signal.SIGUSR2  # Write to every session, all of which it has lost, and end that step.

# Texts from a caller.
POISON = "kill the worker"
FAIL = "raise an error"

STALE = Text("from a worker that was replaced")
_STALE_EVENTS = 500  # As many as there are echoes in 40 s, which is twice the longest lease.


class _ChaosAdapter(EchoAdapter):
    def __init__(self, session: Session, model: "ChaosEcho") -> None:
        super().__init__(session)
        self._model = model

    async def handle(self, event: Input) -> None:
        if isinstance(event, Text) and event.text == POISON:
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(event, Text) and event.text == FAIL:
            raise MemoryError("on purpose")
        await self._model.is_free.wait()
        await super().handle(event)

    async def write_stale_output(self) -> None:
        """Late echoes would not test the fence: they bear numbers that the next worker has used,
        and Redis drops them as repeats. So this writes more than that worker can have."""
        if self._response is not None:
            await self._response.send(*[STALE] * _STALE_EVENTS)

    async def close(self) -> None:
        self._model.adapters.remove(self)


class ChaosEcho(EchoModel):
    def __init__(self, settings: ModelSettings, thread: ModelThread) -> None:
        self.adapters: set[_ChaosAdapter] = set()
        self.is_free = asyncio.Event()
        self.is_free.set()
        self._released = threading.Event()
        self._steps = thread.mapper(self._stuck_step, max_batch=1)

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        """Echo refuses every `--adapter`, and this class is one."""

    async def open(self, session: Session) -> Adapter:
        self.adapters.add(adapter := _ChaosAdapter(session, self))
        return adapter

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:
            loop.add_signal_handler(STICK, lambda: tasks.create_task(self._stick()))
            loop.add_signal_handler(WAKE, lambda: tasks.create_task(self._wake()))
            await asyncio.Future()

    async def _stick(self) -> None:
        self._released.clear()
        self.is_free.clear()
        await self._steps.call(None)
        self.is_free.set()

    async def _wake(self) -> None:
        for adapter in list(self.adapters):
            await adapter.write_stale_output()
        self._released.set()

    def _stuck_step(self, jobs: Sequence[None]) -> Sequence[None]:
        self._released.wait()
        return jobs
