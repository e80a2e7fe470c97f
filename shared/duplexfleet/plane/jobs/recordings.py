"""Recorded sessions, as export jobs and `--recordings-dir` read them."""

from duplexfleet.plane.inspect.recordings import RecordingStore

# If the runner that writes a recording dies or fails, another tries once this time has passed.
_WRITING_TTL_MS = 60_000
_WRITTEN_MARGIN_MS = 3_600_000
_ARCHIVER_TTL_MS = 60_000  # Long enough for a runner to restart.


class RecordingExports(RecordingStore):
    """Reads recordings on the jobs' connection, where a large one delays no session.

    It also keeps a mark in Redis for each recording that is written to a folder (*archived*), so
    that any number of runners write each one once.
    """

    async def announce_archiver(self) -> int:
        """Say that a runner archives recordings. Call this every few seconds.

        At `--max-recordings`, admission then deletes only archived recordings to make room. Returns
        how many sessions went unrecorded for lack of room since any runner last called this.
        """
        key = self._connection.keys("archiver")
        return int(
            await self._connection.command("SET", key, 0, "PX", _ARCHIVER_TTL_MS, "GET") or 0
        )

    async def begin_archiving(self, session: str) -> bool:
        """Return whether the caller is to write this recording: no other runner has, or is."""
        mark = self._connection.keys("exported", session)
        return bool(
            await self._connection.command("SET", mark, "writing", "NX", "PX", _WRITING_TTL_MS)
        )

    async def mark_archived(self, session: str) -> None:
        connection, partition = self._connection, self._connection.partition(session)
        # The mark must outlast the recording, or the recording would be written again.
        left_ms = max(await partition.command("PTTL", partition.keys("recording", session)), 0)
        mark = connection.keys("exported", session)
        await connection.command("SET", mark, "written", "PX", left_ms + _WRITTEN_MARGIN_MS)
