"""Reading the registry of live workers."""

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.limits import RuntimeLimits
from duplexfleet.plane.admission.pools import Pool, count_pools, room_in_fleet
from duplexfleet.plane.admission.status import LiveWorker, WorkerTotals
from duplexfleet.plane.redis import notifications
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.plane.tenants.credentials import Caller


class WorkerRegistry:
    """The workers whose last advertisement is less than a lease period old."""

    def __init__(self, connection: PipelinedConnection) -> None:
        self._connection = connection
        self._limits = RuntimeLimits(connection)

    async def live(self) -> list[LiveWorker]:
        """This reads every worker, so whatever each gateway does regularly uses `totals`."""
        return await scripts.list_workers(self._connection)

    async def totals(self) -> list[WorkerTotals]:
        """On a large cluster they may be a second old for each thousand workers."""
        return await scripts.summarize_workers(self._connection)

    async def pools(self) -> list[Pool]:
        """One for every kind that the fleet knows, even a kind that has no worker."""
        pools, _ = await self.pools_and_room()
        return pools

    async def pools_and_room(self) -> tuple[list[Pool], int | None]:
        """The room is how many more callers the fleet's limit lets in, or `None` with no limit."""
        waiting = await scripts.count_waiting(self._connection)
        counts = await scripts.count_sessions(self._connection)
        workers, limits = await self.totals(), await self._limits.read()
        return count_pools(workers, waiting, counts, limits), room_in_fleet(counts, limits)

    async def sessions_by_model(self) -> dict[str, int]:
        """The open sessions and jobs of each model that has any. One that is moving counts once."""
        counts = await scripts.count_sessions(self._connection)
        return {count.model: count.sessions for count in counts.models}

    async def kind_of(self, model: str, caller: Caller, field: str = "model") -> str:
        """Return the kind that an id, a kind or an alias stands for, even if it has no worker now.

        Raises a `FleetError` about `field` if `caller` could never be admitted to that model.
        """
        allowed_models, name = caller.key.models if caller.key else None, excerpt(model)
        if (found := await scripts.check_model(self._connection, model, allowed_models)) is None:
            message = f"no model or kind is named {name}; see /v1/models"
            raise FleetError(Code.MODEL_NOT_FOUND, message, field)
        if not found.is_allowed:
            raise FleetError(Code.MODEL_NOT_ALLOWED, f"this API key may not use {name}", field)
        return found.kind

    async def ask_to_drain(self, worker_id: str) -> None:
        """The request goes by pub/sub and may be lost: repeat it until the worker stops
        accepting."""
        channel = self._connection.keys("notifications", worker_id)
        message = notifications.pack(notifications.Notification.DRAIN)
        verb = "SPUBLISH" if self._connection.server.cluster else "PUBLISH"
        await self._connection.command(verb, channel, message)
