"""What every long-running process shares: its id, and how it is told to stop."""

import asyncio
import contextlib
import ctypes
import gc
import platform
import resource
import secrets
import signal
from collections.abc import Iterator

from duplexfleet.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For imports, whose objects last: looking for garbage among them takes a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def settle_heap() -> None:
    """Call once loaded. A full collection over every imported module stalls the event loop for
    longer than an audio frame; this takes them out of the collector's sight."""
    gc.collect()
    gc.freeze()


def allow_many_sockets() -> None:
    """The usual soft limit, 1,024 open files, is for programs that use `select`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS calls its hard limit infinite.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def keep_freed_memory() -> None:
    """glibc gives each large buffer back to the kernel, and faults the next in page by page. For a
    message of 8 MiB, that is a third of the time for which everyone else's audio waits."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)


def new_process_id(role: str) -> str:
    """An id that is never reused, so a restarted process inherits nothing from the last one."""
    return f"{role}-{secrets.token_hex(6)}"


class Shutdown:
    """SIGTERM starts a drain. SIGINT, SIGHUP or a second signal ends it at once."""

    def __init__(self) -> None:
        self.is_listening = False
        self.requested = asyncio.Event()
        self.urgent = asyncio.Event()

    def listen(self) -> None:
        self.is_listening = True
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.request, False)
        loop.add_signal_handler(signal.SIGINT, self.request, True)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
            loop.add_signal_handler(signal.SIGHUP, self.request, True)

    def request(self, urgent: bool) -> None:
        if urgent or self.requested.is_set():
            self.urgent.set()
        self.requested.set()
