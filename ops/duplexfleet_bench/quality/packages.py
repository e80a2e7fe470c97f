"""The Debian packages that hold the corpus. Run this module to fetch those that are missing.

They are unpacked and not installed. So this needs no root, and works in slim images, whose dpkg
leaves out the folder that has the transcripts.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from duplexfleet.errors import SetupError

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "duplexfleet", "corpus")

OPENCV = "opencv-doc"  # It is large, and only `bench vision` fetches it.

# The part of each package that is kept.
_CONTENTS = {
    **{f"asterisk-core-sounds-{code}": "usr/share/doc" for code in ("en", "es", "fr")},
    **{f"asterisk-core-sounds-{code}-wav": "usr/share/asterisk" for code in ("en", "es", "fr")},
    "pocketsphinx-testdata": "usr/share/pocketsphinx/test/data",
    "scratch": "usr/share/scratch/Media/Sounds",
    "python3-imageio": "usr/lib/python3/dist-packages/imageio/resources/images",
    OPENCV: "usr/share/doc/opencv-doc/examples/data",
}
_FOR_TESTS = [package for package in _CONTENTS if package != OPENCV]


def folder_of(package: str) -> Path:
    if not (FOLDER / package).is_dir():
        raise SetupError(
            f"the corpus lacks {package}: run `make corpus`, or `python -m {__spec__.name}`"
        )
    return FOLDER / package


def fetch(packages: Iterable[str]) -> None:
    for package in packages:
        if (FOLDER / package).is_dir():
            continue
        if not shutil.which("apt-get"):
            raise SetupError(f"the corpus needs apt-get: copy {FOLDER} from a machine that has it")
        FOLDER.mkdir(parents=True, exist_ok=True)
        # The package's folder appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=FOLDER) as staged:
            if subprocess.run(["apt-get", "-qq", "download", package], cwd=staged).returncode:
                raise SetupError(f"cannot download {package}: try `apt-get update` first")
            (archive,) = Path(staged).glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", archive, staged], check=True)
            Path(staged, _CONTENTS[package]).rename(FOLDER / package)


if __name__ == "__main__":
    try:
        fetch(_FOR_TESTS)
    except SetupError as error:
        sys.exit(str(error))
