"""Writing a file that holds what a caller said."""

import os
import tempfile
from pathlib import Path

from duplexfleet.errors import SetupError


def write_whole(path: Path, data: bytes) -> None:
    """An older file stays as it was unless all of `data` is written. Only its owner may read the
    new one. Raises `SetupError`."""
    target = path.resolve()
    try:
        if target.exists() and not target.is_file():  # A device or a pipe is not to be replaced.
            path.write_bytes(data)
            return
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".duplexfleet-") as folder:
            draft = Path(folder, "draft")
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
