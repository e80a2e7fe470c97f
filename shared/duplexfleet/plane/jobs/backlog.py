"""How many jobs wait for a runner, and whether there is one."""

from dataclasses import dataclass

from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.scripts import Script

_BACKLOG = Script("jobs/backlog")
_RUNNER_MS = 15_000


@dataclass(frozen=True)
class Backlog:
    queued_jobs: int
    has_runner: bool


async def announce_runner(pipe: Pipe) -> None:
    await pipe.command("SET", pipe.keys("runner"), 1, "PX", _RUNNER_MS)


async def read_backlog(pipe: Pipe) -> Backlog:
    queued_jobs, has_runner = await pipe.script(_BACKLOG)
    return Backlog(queued_jobs, bool(has_runner))
