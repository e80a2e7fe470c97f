"""Runs luacheck on the plane's Lua, with its `--#include` lines understood.

Each file is checked as a copy with the same line numbers. An include becomes a declaration of its
names, and a library ends by using the names that others take from it. So luacheck reports a name
that is not included, an include that is not used, and a library that lacks a name or has a spare.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from duplexfleet import plane
from duplexfleet.plane.redis.scripts import INCLUDE, Script, parse_include

PLANE = Path(plane.__file__).parent
OPTIONS = "--no-config", "--no-color", "--quiet", "--codes", "--std", "lua51"
REDIS_GLOBALS = "--read-globals", "ARGV", "KEYS", "redis", "cjson", "cmsgpack", "struct"
REDEFINED_LOCAL = "411"


def write_copies(folder):
    lines_by_path, exports = {}, defaultdict(set)
    for path in sorted(PLANE.rglob("*.lua")):
        lines = lines_by_path[path.relative_to(PLANE)] = path.read_text().splitlines()
        for number, line in enumerate(lines):
            if line.startswith(INCLUDE):
                source, names = parse_include(line)
                exports[source].update(names)
                lines[number] = f"local {', '.join(names)} = ..."
    for path, lines in lines_by_path.items():
        if path.parent.name == "lib":
            lines += ["return {", *(f"{n}," for n in exports[f"{path.parts[0]}/{path.stem}"]), "}"]
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("\n".join(lines) + "\n")


def write_whole_scripts(folder):
    """Libraries share one scope in a script, so no two of them may define the same name."""
    for path in PLANE.glob("*/lua/*.lua"):
        package = path.parent.parent.name
        (folder / f"{package}-{path.name}").write_text(Script(package, path.stem).source)


def check(write, *options):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        command = "luacheck", ".", *OPTIONS, *REDIS_GLOBALS, *options
        return subprocess.run(command, cwd=folder, check=False).returncode


if __name__ == "__main__":
    sys.exit(check(write_copies) or check(write_whole_scripts, "--only", REDEFINED_LOCAL))
