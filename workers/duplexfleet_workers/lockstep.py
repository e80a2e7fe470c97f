"""PersonaPlex and Moshi without a server. `docs/lockstep.md` is the guide."""

from duplexfleet_workers.models.lockstep.driver import LockstepDriver, LockstepOutput

__all__ = ["LockstepDriver", "LockstepOutput"]
