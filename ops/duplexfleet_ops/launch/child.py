"""A child process that does not outlive its parent."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from duplexfleet_ops.launch import die_with_parent

_POLL_S = 0.05


class Child:
    """One child process, started at once, which `start` can start again after it has exited.

    The child leads a process group of its own, so Ctrl-C reaches only the parent, which then stops
    its children in order. On Linux the child is killed when the parent dies. Its exit raises
    nothing here: look at `status`.
    """

    def __init__(self, label: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.label = label
        self._command = command
        self._environment = environment
        self.start()

    @classmethod
    def of_duplexfleet(
        cls, label: str, args: Sequence[str], settings: Mapping[str, str]
    ) -> "Child":
        """Run a `duplexfleet` command, with `settings` as its environment variables.

        The parent's own DUPLEXFLEET_ variables are left out: those that apply to this child are
        already in `settings`.
        """
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DUPLEXFLEET_")}
        command = [sys.executable, "-P", "-m", "duplexfleet_ops", *args]
        return cls(label, command, {**inherited, **settings})

    def start(self) -> None:
        # These flags keep the script from loading any package, so it takes only milliseconds.
        script = sys.executable, "-I", "-S", die_with_parent.__file__, str(os.getpid())
        self._process = subprocess.Popen(
            [*script, *self._command],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # The parent's standard output is kept for results.
            start_new_session=True,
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

    async def stop(self, signal_number: int, timeout_s: float) -> None:
        """Send the signal, wait up to `timeout_s`, and then kill the child's whole process
        group."""
        self.send(signal_number)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.exited()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        await self.exited()
