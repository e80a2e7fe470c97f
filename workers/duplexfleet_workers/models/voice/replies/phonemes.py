"""Text to phonemes, in a child process: some texts crash espeak, which must not end any call.

Run as a module, this is that child. It answers a line of JSON with a line of JSON.
"""

import functools
import json
import logging
import select
import subprocess
import sys
import threading
from pathlib import Path

from duplexfleet.errors import Code, FleetError

log = logging.getLogger(__name__)

_DEADLINE_S = 30  # It covers the child's start.


class Phonemizer:
    """Any thread may use it. The child ends when this process does, by the end of its input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def sentences(self, config_file: Path, text: str) -> list[list[str]]:
        with self._lock:
            self._child = child = self._child or subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the worker.
            )
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                child.stdin.write(json.dumps([str(config_file), text]).encode() + b"\n")
                child.stdin.flush()
                has_answered = select.select([child.stdout], [], [], _DEADLINE_S)[0]
                sentences: list[list[str]] = json.loads(
                    child.stdout.readline() if has_answered else ""
                )
            except (OSError, ValueError):
                self._child = None
                child.kill()
                child.communicate()
                log.warning("the phonemizer ended with status %s", child.returncode)
                raise FleetError(Code.RESPONSE_FAILED, "the reply cannot be pronounced") from None
            return sentences


def _serve() -> None:
    from piper import PiperConfig, PiperVoice

    @functools.cache
    def voice_for(config_file: str) -> PiperVoice:
        return PiperVoice(None, PiperConfig.from_dict(json.loads(Path(config_file).read_bytes())))

    for line in sys.stdin:
        config_file, text = json.loads(line)
        print(json.dumps(voice_for(config_file).phonemize(text)), flush=True)


if __name__ == "__main__":
    _serve()
