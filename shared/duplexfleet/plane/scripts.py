"""The Lua scripts. Each is safe to run twice, because a call whose reply is lost is repeated."""

import hashlib
from importlib.resources import files

from duplexfleet.plane.keys import lua_definitions
from duplexfleet.plane.notices import Notice


def _read(name: str) -> str:
    return files(__package__).joinpath("lua", f"{name}.lua").read_text()


_PRELUDE = (
    lua_definitions()
    + "".join(f"local {notice.name} = {notice.value}\n" for notice in Notice)
    + _read("prelude")
)


class Script:
    def __init__(self, name: str) -> None:
        self.source = _PRELUDE + _read(name)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


ACQUIT = Script("acquit")
ADMIT = Script("admit")
ADVERTISE = Script("advertise")
APPEND = Script("append")
INHERIT = Script("inherit")
LEAVE = Script("leave")
PLACE = Script("place")
REASSERT = Script("reassert")
RESUME = Script("resume")
SUCCEED = Script("succeed")
SYNC = Script("sync")
WORKERS = Script("workers")
