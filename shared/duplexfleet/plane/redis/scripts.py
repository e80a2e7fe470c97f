"""Loading the plane's Lua scripts, which Redis needs as one text each.

A folder of the plane keeps its scripts in `lua/`, the code that they share in `lua/lib/`, and a
typed wrapper for each script in `scripts.py`. A Lua file names all that it takes from another:

    --#include redis/clock: now_ms, is_future

That puts `redis/lua/lib/clock.lua` before it. Two more sources are made from Python, so that each
stored name is written once: `keys` (see `keys.LAYOUT`) and `constants`. `make lint` checks every
file against its includes, with luacheck.

A script that needs keys of both control and a partition gets them through `redis/shards`, and its
text becomes the function that `run_on_shard` runs.

Redis defines a script's functions anew at every call. The libraries are small for that reason, and
`append`, which runs for every frame, includes few of them.

Every script must be safe to run twice, because a call whose reply was lost is repeated. One that
keeps a session alive or frees memory starts with `#!lua flags=allow-oom`, so that a full Redis runs
it. `redis/lua/lib/memory.lua` says what keeps Redis from filling.
"""

import enum
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

from duplexfleet.plane.redis.keys import CONTROL, LAYOUT, PARTITION_CHARS, SessionField, SideField
from duplexfleet.plane.redis.notifications import Notification

INCLUDE = "--#include "

Argument = bytes | str | int


class Updates(enum.Enum):
    """On a cluster: what a script's caller waits for, of its updates for other shards."""

    REQUIRED = enum.auto()  # All of them. If one fails, so does the call, and it is not retried.
    TRIED_FIRST = enum.auto()  # One attempt. If that fails, they are retried in the background.
    IN_BACKGROUND = enum.auto()  # None. The script must go on while the other shards are away.


class Include(NamedTuple):
    source: str
    names: list[str]


def parse_include(line: str) -> Include:
    source, _, names = line.removeprefix(INCLUDE).partition(":")
    return Include(source, names.replace(",", " ").split())


def _key_function(key: str) -> str:
    """ARGV[1] is always the fleet's key prefix."""
    template = LAYOUT[key].replace("{}", "' .. id .. '")
    return f"local function {key}_key(id) return ARGV[1] .. '{template}' end"


_CONSTANTS: dict[str, int | str] = {
    "CONTROL": CONTROL,
    "PARTITION_CHARS": PARTITION_CHARS,
    **{notification.name: notification.value for notification in Notification},
    **{f"{field.name}_FIELD": field.value for field in SessionField},
    **{f"{field.name}_SUFFIX": field.value for field in SideField},
}
GENERATED = {
    "keys": {f"{key}_key": _key_function(key) for key in LAYOUT},
    "constants": {name: f"local {name} = {value!r}" for name, value in _CONSTANTS.items()},
}


def _read(folder: str, path: str) -> str:
    return files(f"duplexfleet.plane.{folder}").joinpath(f"lua/{path}.lua").read_text()


def _with_includes(text: str) -> Iterator[str]:
    """Yield all that `text` needs, each piece after its own needs, and then `text` itself."""
    for line in text.splitlines():
        if not line.startswith(INCLUDE):
            continue
        source, names = parse_include(line)
        if source in GENERATED:
            yield from (GENERATED[source][name] for name in names)
        else:
            folder, name = source.split("/")
            yield from _with_includes(_read(folder, f"lib/{name}"))
    yield text


class Script:
    """The script `FOLDER/lua/NAME.lua`, behind one copy of everything that it includes."""

    def __init__(self, folder: str, name: str, updates: Updates = Updates.TRIED_FIRST) -> None:
        text = _read(folder, name)
        # Redis looks for the flags only on the first line.
        flags = text[: text.index("\n") + 1] if text.startswith("#!") else ""
        *libraries, body = dict.fromkeys(_with_includes(text.removeprefix(flags)))
        self.updates = updates
        self.spans_shards = _read("redis", "lib/shards") in libraries
        if self.spans_shards:
            body = f"return run_on_shard(function()\n{body}end)"
        self.source = flags + "\n".join([*libraries, body])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
