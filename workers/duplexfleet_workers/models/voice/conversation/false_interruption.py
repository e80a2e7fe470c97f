"""Going on with a reply that was cut off by a sound without words, such as a cough."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from duplexfleet.conversation import Item, Message, ToolCall, ToolResult
from duplexfleet.events import Text
from duplexfleet_workers.models.voice.conversation.history import HistoryEntry
from duplexfleet_workers.models.voice.prompt import Prompt, is_system, text_of
from duplexfleet_workers.models.voice.reply_model import Meter, ReplyPiece
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.tts.clauses import ClauseSplitter
from duplexfleet_workers.sdk.session import Session


def ends_in_noise(items: Sequence[Item]) -> bool:
    """Whether, since a reply was last heard, the caller has had turns and said nothing in them."""
    has_noise = False
    for item in reversed(items):
        if _is_noise(item):
            has_noise = True
        elif (_is_reply(item) and not text_of(item)) or _is_unfinished_call(item):
            continue
        elif _is_reply(item) or is_system(item) or isinstance(item, ToolCall):
            break
        elif not (has_noise and _is_blank(item)):
            return False  # It is a question or a tool's result, of whose answer nothing was heard.
    return has_noise


@dataclass(frozen=True)
class CutReply:
    """What is known of a reply that the caller has not heard to its end."""

    item_ids: frozenset[str]  # Its parts, and the noises between and after them.
    heard: str
    whole_text: str | None  # Of its last part, or `None` if the model had not finished writing.

    @classmethod
    def at_end_of(cls, entries: Sequence[HistoryEntry]) -> "CutReply | None":
        """Returns `None` if the caller has heard all of the last reply after all."""
        item_ids, heard, parts = set[str](), list[str](), list[Item]()
        for entry in reversed(entries):
            item = entry.item
            if _is_reply(item):
                is_heard = entry.is_wholly_heard
                if is_heard and not parts:
                    return None
                # Words that led up to an unfinished call were part of the same reply.
                if is_heard and not _is_unfinished_call(parts[-1]):
                    break
                parts.append(item)
                heard.append(text_of(entry.as_heard))
            elif _is_unfinished_call(item):
                parts.append(item)
            elif isinstance(item, ToolCall) and not parts:
                return None  # The next reply is due when the tool's result has come.
            elif not (_is_noise(item) or _is_blank(item)):
                break
            item_ids.add(item.id)
        whole_text = text_of(parts[0]) if parts and _is_whole(parts[0]) else None
        return cls(frozenset(item_ids), "\n".join(reversed(heard)), whole_text)

    def remainder(
        self, session: Session, stages: Stages, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        """The reply, from the start of the clause in which it was cut off.

        An unfinished reply is written again from the same prompt. If the model then words it in
        another way, it is spoken from the first clause that differs. A model that makes its own
        speech can only begin again.
        """
        prompt = replace(prompt, items=[i for i in prompt.items if i.id not in self.item_ids])
        if stages.speech is None:
            return stages.reply_model.reply(session, prompt, meter)
        if self.whole_text is None:
            silent = replace(prompt, setup=prompt.setup.but(speaks=False))
            pieces = stages.reply_model.reply(session, silent, meter)
        else:
            pieces = _only(Text(self.whole_text))
        return stages.speech.speak(session, _without_heard(pieces, self.heard), prompt.setup)


async def _only(piece: ReplyPiece) -> AsyncGenerator[ReplyPiece, None]:
    yield piece


async def _without_heard(
    pieces: AsyncGenerator[ReplyPiece, None], heard: str
) -> AsyncGenerator[ReplyPiece, None]:
    """Leave out the leading clauses that are in `heard`."""
    splitter = ClauseSplitter()
    async with contextlib.aclosing(pieces):
        while True:
            piece = await anext(pieces, None)
            clauses = splitter.feed(piece.text) if isinstance(piece, Text) else splitter.flush()
            while clauses and clauses[0].strip() in heard:
                del clauses[0]
            if clauses:
                yield Text("".join([*clauses, *splitter.flush()]).lstrip())
            if piece is not None and not isinstance(piece, Text):
                yield piece
            if clauses or not isinstance(piece, Text):
                break
        async for piece in pieces:
            yield piece


def _is_reply(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "assistant"


def _is_whole(item: Item) -> bool:
    return isinstance(item, ToolResult) or item.status == "completed"


def _is_unfinished_call(item: Item) -> bool:
    return isinstance(item, ToolCall) and not _is_whole(item)


def _is_noise(item: Item) -> bool:
    """Whether it is a spoken turn of the caller's in which no word was recognised."""
    if not isinstance(item, Message) or item.role != "user" or item.speech is None:
        return False
    return item.speech.transcript is not None and not item.words


def _is_blank(item: Item) -> bool:
    """Whether it has neither text nor speech, like a picture from a camera."""
    return isinstance(item, Message) and not item.text and item.speech is None
