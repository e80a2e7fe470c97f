"""A side's checkpoint, as the changes that Redis has yet to be told. No I/O here.

Parts are stored in slices, each in a field of its own that is never overwritten. A commit names the
next generation and drops the fields that it replaces, so Redis always holds one whole checkpoint,
however many writes the next one takes.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from duplexfleet.envelope import SLICE_BYTES

Changes = Mapping[str, bytes | None]  # A part that is `None` is removed.


def _field_name(generation: int, number: int, part: str) -> str:
    return f"{generation}:{number}:{part}"


def generation_of(field_name: str) -> int:
    return int(field_name.partition(":")[0])


def _slices(data: bytes | None) -> list[bytes]:
    if data is None:
        return []
    return [data[start : start + SLICE_BYTES] for start in range(0, len(data) or 1, SLICE_BYTES)]


@dataclass
class Commit:
    generation: int = 0
    read_seq: int = 0  # The state holds the input up to here,
    wrote_seq: int = 0  # and has made the output up to here.
    holds_from: int | None = None  # No entry from this one on may be stored before it.
    puts: deque[tuple[str, bytes]] = field(default_factory=deque)
    drops: list[str] = field(default_factory=list)
    field_count: int = 0  # With the puts, and before the drops.


class Checkpoints:
    def __init__(self) -> None:
        self.parts: dict[str, bytes] = {}  # As of `latest`.
        self.latest = self.stored = Commit()
        self.pending: deque[Commit] = deque()
        self._fields: dict[str, list[str]] = {}  # Of each part's slices.
        self._field_count = 0

    def changes_to(self, parts: Mapping[str, bytes]) -> Changes:
        changed = {name: data for name, data in parts.items() if self.parts.get(name) != data}
        return dict.fromkeys(self.parts.keys() - parts.keys()) | changed

    def add(self, changes: Changes, read_seq: int, wrote_seq: int, holds_from: int | None) -> None:
        self._add(changes, Commit(self.latest.generation + 1, read_seq, wrote_seq, holds_from))

    def committed(self) -> None:
        self.stored = self.pending.popleft()

    @property
    def base_generation(self) -> int:
        """What Redis has to be at, after it has lost the checkpoint, for `rewind` to follow."""
        return max(self.latest.generation - 1, 0)

    def rewind(self) -> None:
        """Write the latest whole, in place of all that are pending."""
        latest, parts = self.latest, self.parts
        self.stored = Commit(self.base_generation, self.stored.read_seq, self.stored.wrote_seq)
        self.parts, self._fields, self._field_count = {}, {}, 0
        self.pending.clear()
        if latest.generation:
            self._add(parts, Commit(latest.generation, latest.read_seq, latest.wrote_seq))

    def adopt(self, commit: Commit, fields: Mapping[str, bytes]) -> None:
        """Go on from a checkpoint that another process has stored."""
        names: dict[str, dict[int, str]] = defaultdict(dict)
        for name in fields:
            _, number, part = name.split(":", 2)
            names[part][int(number)] = name
        self._fields = {part: [by[n] for n in range(len(by))] for part, by in names.items()}
        self.parts = {part: b"".join(fields[n] for n in ns) for part, ns in self._fields.items()}
        self._field_count = len(fields)
        self.latest = self.stored = commit

    def _add(self, changes: Changes, commit: Commit) -> None:
        for part, data in changes.items():
            old, old_names = _slices(self.parts.pop(part, None)), self._fields.pop(part, [])
            names = []
            for number, piece in enumerate(_slices(data)):
                if old[number : number + 1] == [piece]:
                    names.append(old_names[number])
                else:
                    names.append(_field_name(commit.generation, number, part))
                    commit.puts.append((names[-1], piece))
            commit.drops += set(old_names).difference(names)
            if data is not None:
                self.parts[part], self._fields[part] = data, names
        commit.field_count = self._field_count + len(commit.puts)
        self._field_count = commit.field_count - len(commit.drops)
        self.latest = commit
        self.pending.append(commit)
