"""Keeping a small model from imitating the replies that its caller has cut off.

The history has only the words that were heard. Given a few such fragments, a small model answers
everything with another, such as "I'm here". Marking each cut in the prompt makes this worse,
because the model then copies the mark too.
"""

import re

from duplexfleet.conversation import Item
from duplexfleet_workers.models.voice.prompt import Prompt, text_of

MAX_REFUSED_STOPS = 8  # Some languages end a sentence with no mark, so a stop must win in the end.

# This is about a second of speech. Unlike words or characters, bytes measure that in any script.
_MAX_FALSE_START_BYTES = 18
_SENTENCE_MARK = re.compile(r"[.!?\u3002\uff01\uff1f]")


def is_false_start(item: Item, prompt: Prompt) -> bool:
    """Whether it is a reply that was cut off before it had said anything.

    Nobody reacts so soon, so the caller had only paused. Without the item, the two parts of what
    they said make one turn.
    """
    if item.id not in prompt.cut_reply_ids:
        return False
    text = text_of(item)
    return len(text.encode()) <= _MAX_FALSE_START_BYTES and not _SENTENCE_MARK.search(text)


def may_stop_after(last_char: str, prompt: Prompt) -> bool:
    """A model that has been shown a fragment must end its sentence."""
    if prompt.is_aside or not (last_char.isalnum() or last_char == ","):
        return True
    cut = (item for item in prompt.items if item.id in prompt.cut_reply_ids)
    return all(is_false_start(item, prompt) for item in cut)
