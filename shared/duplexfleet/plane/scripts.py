"""The Lua scripts. Each is safe to run twice, because a call whose reply is lost is repeated."""

import hashlib
import re
from importlib.resources import files

from duplexfleet.conversation import TRANSCRIBE
from duplexfleet.plane.keys import lua_definitions
from duplexfleet.plane.notices import Notice

# Known before any worker has been seen, so that a pool can start from nothing.
BUILT_IN_KINDS = {kind: kind for kind in ("echo", "lockstep", "video", "vision", "voice")}
BUILT_IN_KINDS[TRANSCRIBE] = "voice"


def _read(name: str) -> str:
    return files(__package__).joinpath("lua", f"{name}.lua").read_text()


_PRELUDE = (
    lua_definitions()
    + "".join(f"local {notice.name} = {notice.value}\n" for notice in Notice)
    + "local BUILT_IN_KINDS = { "
    + ", ".join(f"{name} = '{kind}'" for name, kind in BUILT_IN_KINDS.items())
    + " }\n"
    + "".join(map(_read, ("prelude", "capacity", "lines")))
)


def _with_what_it_uses(body: str) -> str:
    """Redis defines a script's functions anew at every call, which can cost more than its work."""
    used = set(re.findall(r"\w+", body))
    for statement in reversed(re.split(r"\n(?=local )", _PRELUDE)):
        defined = re.match(r"local (?:function )?(\w+)(?:\(| =)", statement)
        if not defined or defined[1] in used:
            body = f"{statement}\n{body}"
            used.update(re.findall(r"\w+", statement))
    return body


class Script:
    def __init__(self, *names: str) -> None:
        self.source = _with_what_it_uses("".join(map(_read, names)))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


ACQUIT = Script("acquit")
ADMIT = Script("admit")
ADVERTISE = Script("advertise")
APPEND = Script("append")
GIVE_UP = Script("give_up")
INHERIT = Script("inherit")
KICK = Script("kick")
LEAVE = Script("leave")
METER = Script("meter")
MINT = Script("mint")
PLACE = Script("place")
REASSERT = Script("reassert")
RESUME = Script("resume")
SUCCEED = Script("succeed")
SYNC = Script("sync")
WAITING = Script("waiting")
WORKERS = Script("workers")
