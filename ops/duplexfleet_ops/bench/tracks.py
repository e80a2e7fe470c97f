"""When each of a caller's frames was due, and when its answer came."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Track:
    due_at: list[float]
    lateness_s: list[float] = field(default_factory=list, kw_only=True)  # The generator's own.
    arrivals: list[tuple[int, float]] = field(default_factory=list, kw_only=True)  # Number, time.

    def round_trips_s(self, first: int = 0) -> list[float]:
        """A lockstep model may go on speaking after the last frame; that is no answer."""
        return [at - self.due_at[n] for n, at in self.arrivals if first <= n < len(self.due_at)]


def tally(tracks: Iterable[Track]) -> dict[str, int]:
    frames = dict.fromkeys(("sent", "lost", "repeated", "reordered"), 0)
    for track in tracks:
        numbers = [number for number, _ in track.arrivals]
        frames["sent"] += len(track.due_at)
        frames["lost"] += len(track.due_at) - len(set(numbers))
        frames["repeated"] += len(numbers) - len(set(numbers))
        frames["reordered"] += sum(b < a for a, b in itertools.pairwise(numbers))
    return frames
