"""How two runs differ. Timing is reported and never judged. No I/O here."""

import difflib
import itertools
import math
import re
from collections.abc import Iterator

from msgspec import Struct

from duplexfleet.errors import Code
from duplexfleet_ops.replay.run import UNFINISHED, Reply, Run

_AUDIO_TOLERANCE = 0.15  # A voice says the same words a little differently each time.
_AUDIO_TOLERANCE_MS = 100
_MAX_DIFFED_WORDS = 4000
_CONTEXT_WORDS = 16
# These befall a session, and are none of the model's doing.
_CIRCUMSTANCES = Code.KICKED, Code.PREEMPTED, Code.SESSION_RESUME_EXPIRED, Code.SHUTTING_DOWN


class Result(Struct, frozen=True):
    """One response of one run."""

    status: str
    reason: str | None
    text: str
    audio_ms: int
    opaque_audio_bytes: int
    video_frames: int
    first_output_ms: float | None


class Pair(Struct, frozen=True):
    number: int
    differences: list[str]
    is_media_identical: bool | None  # `None` if there is none, or it was interrupted.
    recorded: Result | None
    replayed: Result | None


class Outcome(Struct, frozen=True):
    """One run as a whole."""

    model: str | None
    transcripts: list[str]
    errors: list[str]  # Codes. The last may be the one that ended the session.
    dropped: int


class Comparison(Struct, frozen=True):
    differs: bool
    differences: list[str]  # Of the outcomes.
    recorded: Outcome
    replayed: Outcome
    responses: list[Pair]


def compare(recorded: Run, replayed: Run, reaches_the_end: bool, is_exact: bool) -> Comparison:
    """What a recording stops short of is not held against the replay."""
    replies = replayed.replies if reaches_the_end else replayed.replies[: len(recorded.replies)]
    both = itertools.zip_longest(recorded.replies, replies)
    pairs = [_pair(number, old, new, is_exact) for number, (old, new) in enumerate(both, 1)]
    before, after = _outcome(recorded), _outcome(replayed)
    has_heard_all = reaches_the_end and recorded.closed is not None and not recorded.closed.error
    heard = after.transcripts if has_heard_all else after.transcripts[: len(before.transcripts)]
    checks = {"transcripts": before.transcripts != heard, "errors": before.errors != after.errors}
    differences = [name for name, differs in checks.items() if differs]
    differs = bool(differences) or any(pair.differences for pair in pairs)
    return Comparison(differs, differences, before, after, pairs)


def word_diff(old: str, new: str) -> str:
    """As `git diff --word-diff` writes it, from a little before the first difference."""
    old_words, new_words = (re.findall(r"\s+|\S+", text) for text in (old, new))
    alike = itertools.takewhile(bool, map(str.__eq__, old_words, new_words))
    start = max(sum(alike) - _CONTEXT_WORDS, 0)
    end = start + _MAX_DIFFED_WORDS
    a, b = old_words[start:end], new_words[start:end]
    parts = ["..." * (start > 0)]
    for change, a_from, a_to, b_from, b_to in difflib.SequenceMatcher(
        str.isspace, a, b
    ).get_opcodes():
        gone, come = "".join(a[a_from:a_to]), "".join(b[b_from:b_to])
        parts.append(gone if change == "equal" else f"[-{gone}-]" * bool(gone))
        parts.append(f"{{+{come}+}}" * (change != "equal" and bool(come)))
    return "".join(parts) + "..." * (max(len(old_words), len(new_words)) > end)


def _outcome(run: Run) -> Outcome:
    last = run.closed.error if run.closed else None
    errors = run.errors + ([str(last.code)] if last and last.code not in _CIRCUMSTANCES else [])
    return Outcome(run.opened.model if run.opened else None, run.transcripts, errors, run.dropped)


def _pair(number: int, old: Reply | None, new: Reply | None, is_exact: bool) -> Pair:
    if old is None or new is None:
        return Pair(number, ["extra" if new else "missing"], None, _result(old), _result(new))
    differences, is_identical = list(_differences(old, new)), None
    if not _was_interrupted(old) and (old.audio_ms or old.opaque_audio_bytes or old.video_frames):
        is_identical = old.media_hash.digest() == new.media_hash.digest()
        differences += ["media"] * (is_exact and not is_identical)
    return Pair(number, differences, is_identical, _result(old), _result(new))


def _was_interrupted(reply: Reply) -> bool:
    return reply.status in ("cancelled", UNFINISHED)


def _differences(old: Reply, new: Reply) -> Iterator[str]:
    """Where an interruption lands is a matter of timing, so only what both runs have counts."""
    if new.status == "failed" if old.status == UNFINISHED else new.status != old.status:
        yield "status"
    old_text, new_text = old.text, new.text
    if _was_interrupted(old):
        is_cut_earlier = old.status == new.status and new.deltas and old_text.startswith(new_text)
        if not (new_text.startswith(old_text) or is_cut_earlier):
            yield "text"
        return
    if new_text != old_text:
        yield "text"
    tolerances = {"rel_tol": _AUDIO_TOLERANCE, "abs_tol": _AUDIO_TOLERANCE_MS}
    if not (
        math.isclose(old.audio_ms, new.audio_ms, **tolerances)
        and math.isclose(old.opaque_audio_bytes, new.opaque_audio_bytes, rel_tol=_AUDIO_TOLERANCE)
    ):
        yield "audio"
    if new.video_frames != old.video_frames:
        yield "video"


def _result(reply: Reply | None) -> Result | None:
    if reply is None:
        return None
    sizes = round(reply.audio_ms), reply.opaque_audio_bytes, reply.video_frames
    return Result(reply.status, reply.reason, reply.text, *sizes, reply.first_output_ms)
