"""A child process that does not outlive its parent."""

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_POLL_S = 0.05


def _die_with_parent() -> None:
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Child:
    """It has a session of its own, so Ctrl-C reaches only the parent, which stops all in order."""

    def __init__(self, label: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.label = label
        self._command = command
        self._environment = environment
        self.start()

    @classmethod
    def of_duplexfleet(
        cls, label: str, args: Sequence[str], settings: Mapping[str, str]
    ) -> "Child":
        """Our own settings in the environment are already part of `settings`, where they apply."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DUPLEXFLEET_")}
        command = [sys.executable, "-P", "-m", "duplexfleet_ops", *args]
        return cls(label, command, {**inherited, **settings})

    def start(self) -> None:
        gc.collect()  # A collection after the fork could wait for threads that the child lacks.
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # Ours is kept for results.
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """The exit status, once it has exited."""
        return self._process.poll()

    def send(self, signal_number: int) -> None:
        self._process.send_signal(signal_number)

    async def exited(self) -> None:
        while self.status is None:
            await asyncio.sleep(_POLL_S)

    async def stop(self, signal_number: int, patience_s: float) -> None:
        self.send(signal_number)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self.exited()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # Along with anything that it has started.
        await self.exited()
