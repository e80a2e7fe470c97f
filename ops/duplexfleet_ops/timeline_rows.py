"""A timeline as rows of text. The columns are fixed, so that rows can be printed as they come."""

from collections.abc import Iterator, Sequence

from duplexfleet.timeline import Line, Sound, describe_sound

_ROW = "{:>9}  {:<3}  {:>8}  {:>11}  {:<19}  {}"
_STREAMS = {"in": "input", "out": "output"}
_NOTABLE_PAUSE_MS = 250
_MAX_RUN_MS = 1000

HEADING = _ROW.format("SECONDS", "WAY", "TO REDIS", "AFTER INPUT", "EVENT", "").rstrip()


def rows_of(lines: Sequence[Line]) -> Iterator[str]:
    for run in _runs(lines):
        first = run[0]
        if first.missed_entries:
            stream = _STREAMS[first.direction]
            yield f"... {first.missed_entries} entries of the {stream} were gone before this read"
        summary = first.summary
        if len(run) > 1:
            summary = f"{describe_sound(_together(run))}, in {len(run)} pieces"
        if first.first_output_ms is not None:
            summary += f"  [first output after {first.first_output_ms:.0f} ms]"
        slowest_ms = max((n.to_redis_ms for n in run if n.to_redis_ms is not None), default=None)
        yield _ROW.format(
            f"{first.at_ms / 1000:.3f}",
            first.direction,
            *("" if ms is None else f"{ms:.0f} ms" for ms in (slowest_ms, first.after_input_ms)),
            first.type + ("" if first.response is None else f" #{first.response}"),
            summary,
        ).rstrip()


def _runs(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Audio that flows one way without a pause takes one row a second."""
    run: list[Line] = []
    for line in lines:
        if run and not _continues(run, line):
            yield run
            run = []
        run.append(line)
    yield run


def _continues(run: list[Line], line: Line) -> bool:
    last = run[-1]
    if not (last.sound and line.sound) or line.missed_entries:
        return False
    return (
        (line.direction, line.response) == (last.direction, last.response)
        and (line.sound.peak_dbfs is None) == (last.sound.peak_dbfs is None)
        and line.at_ms - last.at_ms < (last.sound.duration_ms or 0) + _NOTABLE_PAUSE_MS
        and line.at_ms - run[0].at_ms < _MAX_RUN_MS
    )


def _together(run: list[Line]) -> Sound:
    sounds = [line.sound for line in run if line.sound]
    return Sound(
        sum(sound.size_bytes for sound in sounds),
        sum(sound.duration_ms or 0 for sound in sounds) or None,
        max((sound.peak_dbfs for sound in sounds if sound.peak_dbfs is not None), default=None),
    )
