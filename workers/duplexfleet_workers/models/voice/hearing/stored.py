"""What is being heard, as parts of a checkpoint."""

import hashlib

from msgspec import Struct, msgpack
from msgspec.structs import replace

from duplexfleet.conversation import Setup
from duplexfleet_workers.models.voice.hearing.listener import Listener, ListenerState
from duplexfleet_workers.models.voice.hearing.scribe import Scribe, Utterance
from duplexfleet_workers.runtime.seam import Checkpoint


class _Hearing(Struct):
    """Without its audio, which has parts of its own so that it is written once."""

    listener: ListenerState
    utterances: list[Utterance]
    language: str = ""


def part_name(kind: str, item_id: str) -> str:
    """Callers choose ids, so they are kept out of names."""
    return f"{kind}-{hashlib.blake2s(item_id.encode(), digest_size=10).hexdigest()}"


def parts_of(
    listener: Listener, scribe: Scribe, setup: Setup, keeps_turn: bool
) -> dict[str, bytes]:
    state, tape = listener.checkpoint(setup, keeps_turn)
    utterances = [u for u in scribe.utterances if not u.is_draft]
    unrecognised = {
        part_name(f"phrase-{number}", utterance.item_id): phrase.pcm
        for utterance in utterances
        for number, phrase in enumerate(utterance.phrases)
        if phrase.pcm
    }
    bare = [replace(u, phrases=[replace(p, pcm=b"") for p in u.phrases]) for u in utterances]
    hearing = _Hearing(state, bare, scribe.last_language)
    return {"hearing": msgpack.encode(hearing), "tape": tape} | unrecognised


def restore(listener: Listener, scribe: Scribe, checkpoint: Checkpoint) -> None:
    hearing = msgpack.decode(checkpoint["hearing"], type=_Hearing)
    scribe.last_language = hearing.language
    for utterance in hearing.utterances:
        for number, phrase in enumerate(utterance.phrases):
            phrase.pcm += checkpoint.get(part_name(f"phrase-{number}", utterance.item_id), b"")
        scribe.begin(utterance)
    listener.restore(hearing.listener, checkpoint.get("tape", b""))
    scribe.report()
