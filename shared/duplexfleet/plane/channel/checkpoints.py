"""A side's checkpoints, as the changes that Redis has yet to be told. No I/O here.

A checkpoint is a set of named parts. Redis has it in one hash, where each slice of each part is a
field named `GENERATION:SLICE:PART`. A field is never overwritten: a changed slice gets a new one. A
commit then raises the stored generation and deletes the fields that were replaced, in one step. So
Redis always has one whole checkpoint, however many writes the next one takes.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from duplexfleet.plane.channel.envelope import SLICE_BYTES

Changes = Mapping[str, bytes | None]  # By part. A part that is `None` is removed.


def _field_name(generation: int, slice_number: int, part: str) -> str:
    return f"{generation}:{slice_number}:{part}"


def generation_of(field_name: str) -> int:
    return int(field_name.partition(":")[0])


def part_of(field_name: str) -> str:
    return field_name.split(":", 2)[2]


def _slices(data: bytes) -> list[bytes]:
    """An empty part has one empty slice, which tells it from a part that is absent."""
    if len(data) <= SLICE_BYTES:
        return [data]
    return [data[start : start + SLICE_BYTES] for start in range(0, len(data), SLICE_BYTES)]


@dataclass
class CheckpointCommit:
    """One checkpoint's position in the two streams, and what has to be written to store it."""

    generation: int = 0  # Checkpoints are numbered from 1.
    read_seq: int = 0  # The state includes the peer's entries up to this one.
    wrote_seq: int = 0  # The state has produced our own entries up to this one.
    deferred_from_seq: int | None = None  # No entry from this one on is stored before the commit.
    puts: deque[tuple[str, bytes]] = field(default_factory=deque)  # Fields not yet stored.
    drops: list[str] = field(default_factory=list)  # Fields that the commit deletes.
    # The size of the hash after the puts and before the drops. If Redis has another, it lost some.
    field_count: int = 0


class Checkpoints:
    """Owns the latest checkpoint's parts, and the commits that Redis has not yet confirmed."""

    def __init__(self) -> None:
        self.parts: dict[str, bytes] = {}  # As of `latest`.
        self.latest = self.stored = CheckpointCommit()  # The last taken, and the last confirmed.
        self.pending: deque[CheckpointCommit] = deque()
        self._field_names: dict[str, list[str]] = {}  # Of each part's slices, as of `latest`.
        self._field_count = 0

    @property
    def base_generation(self) -> int:
        """The generation that Redis must be reset to before a `rewind`: the one before the
        latest."""
        return max(self.latest.generation - 1, 0)

    def changes_to(self, parts: Mapping[str, bytes]) -> Changes:
        changed = {name: data for name, data in parts.items() if self.parts.get(name) != data}
        return dict.fromkeys(self.parts.keys() - parts.keys()) | changed

    def add(
        self, changes: Changes, read_seq: int, wrote_seq: int, deferred_from_seq: int | None
    ) -> None:
        generation = self.latest.generation + 1
        self._add(changes, CheckpointCommit(generation, read_seq, wrote_seq, deferred_from_seq))

    def on_committed(self) -> None:
        self.stored = self.pending.popleft()

    def rewind(self) -> None:
        """Redis has lost the hash. Replace the pending commits by one with every field of the
        latest."""
        latest, parts = self.latest, self.parts
        self.stored = CheckpointCommit(
            self.base_generation, self.stored.read_seq, self.stored.wrote_seq
        )
        self.parts, self._field_names, self._field_count = {}, {}, 0
        self.pending.clear()
        if latest.generation:
            self._add(parts, CheckpointCommit(latest.generation, latest.read_seq, latest.wrote_seq))

    def adopt(self, commit: CheckpointCommit, fields: Mapping[str, bytes]) -> None:
        """Go on from a checkpoint that another process has stored."""
        names_by_part: dict[str, dict[int, str]] = defaultdict(dict)
        for name in fields:
            _, slice_number, part = name.split(":", 2)
            names_by_part[part][int(slice_number)] = name
        self._field_names = {
            part: [names[number] for number in range(len(names))]
            for part, names in names_by_part.items()
        }
        self.parts = {
            part: b"".join(fields[name] for name in names)
            for part, names in self._field_names.items()
        }
        self._field_count = len(fields)
        self.latest = self.stored = commit

    def _add(self, changes: Changes, commit: CheckpointCommit) -> None:
        for part, data in changes.items():
            old_data, old_names = self.parts.pop(part, None), self._field_names.pop(part, [])
            if data is None:
                commit.drops += old_names
                continue
            old_slices, names = [] if old_data is None else _slices(old_data), []
            for number, data_slice in enumerate(_slices(data)):
                if number < len(old_slices) and old_slices[number] == data_slice:
                    names.append(old_names[number])
                else:
                    names.append(name := _field_name(commit.generation, number, part))
                    commit.puts.append((name, data_slice))
            if old_names:
                commit.drops += set(old_names).difference(names)
            self.parts[part], self._field_names[part] = data, names
        commit.field_count = self._field_count + len(commit.puts)
        self._field_count = commit.field_count - len(commit.drops)
        self.latest = commit
        self.pending.append(commit)
