"""From a prompt to the tokens of a checkpoint's chat template."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from duplexfleet.conversation import Item, Message
from duplexfleet_workers.models.text.tokens import Vocabulary
from duplexfleet_workers.models.voice.replies import tool_talk
from duplexfleet_workers.models.voice.replies.prompt import (
    Prompt,
    chat_messages,
    chat_tool,
    text_of,
)

_MESSAGE_FRAME_TOKENS, _TOOL_FRAME_TOKENS = 8, 32
_QUESTION_TOKENS = 100  # Half a minute of speech.
_REMEMBERED_COUNTS = 65_536
_NO_WORDS = Message("", "user", "...")


class ChatTemplate:
    """Any thread may use it."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        context_tokens: int,
        reread_tokens: float = math.inf,
    ) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template: choose an instruct model")
        self.knows_tools = "tool" in str(tokenizer.chat_template)
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context_tokens = context_tokens
        self._reread_tokens = reread_tokens
        self._counts: dict[int, int] = {}  # Else each turn would count the whole call again.
        markers = [t for t in tokenizer.get_added_vocab() if len(t) > 1 and not t.isspace()]
        self._marker = re.compile("|".join(map(re.escape, [*markers, *tool_talk.TAGS])))

    def tokens(self, prompt: Prompt, spare_tokens: int = 0) -> list[int]:
        room = self._context_tokens - prompt.max_new_tokens - len(self._render(prompt, [_NO_WORDS]))
        room -= min(spare_tokens, room // 8)
        return self._render(prompt, prompt.fitted(self._tokens_of, room, self._reread_tokens))

    def tokens_ahead(self, prompt: Prompt) -> list[int]:
        """They begin as the next turn's will: what its question would push out goes now."""
        return self.tokens(replace(prompt, items=[*prompt.items, _NO_WORDS]), _QUESTION_TOKENS)

    def _tokens_of(self, item: Item) -> int:
        frame = _MESSAGE_FRAME_TOKENS if isinstance(item, Message) else _TOOL_FRAME_TOKENS
        text = text_of(item)
        if (count := self._counts.get(hash(text))) is None:
            if len(self._counts) >= _REMEMBERED_COUNTS:
                self._counts.clear()
            count = self._counts[hash(text)] = len(self._vocabulary.markup(self._defused(text)))
        return frame + count

    def _render(self, prompt: Prompt, items: Sequence[Item]) -> list[int]:
        declared = [chat_tool(tool, json.loads(tool.parameters_json)) for tool in prompt.tools]
        given = chat_messages(prompt.setup.instructions, items), declared
        messages, tools = json.loads(self._defused(json.dumps(given, ensure_ascii=False)))
        if not self.knows_tools:
            messages = tool_talk.with_calls_retold(messages)
        text = self._tokenizer.apply_chat_template(
            tool_talk.as_plain_chat(messages, tools) or [{"role": "user", "content": ""}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # A caller would hear the thoughts, or wait through them.
        )
        return self._vocabulary.markup(text)

    def _defused(self, text: str) -> str:
        """A zero-width space keeps a caller's `<|im_end|>` from becoming the control token."""
        return self._marker.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)
