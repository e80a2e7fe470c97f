"""From a prompt to the tokens of a checkpoint's chat template."""

import json  # The exact text that it writes becomes the model's tokens.
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from duplexfleet.conversation import Item, Message
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.models.voice.llm import cut_replies, tool_prompts
from duplexfleet_workers.models.voice.prompt import Prompt, chat_messages, chat_tool, text_of

_MESSAGE_OVERHEAD_TOKENS, _TOOL_OVERHEAD_TOKENS = 8, 32
_NEXT_TURN_TOKENS = 100  # Room for the turn that is being spoken: half a minute of speech.
_MAX_CACHED_COUNTS = 65_536
_PLACEHOLDER_TURN = Message("", "user", "...")


class ChatTemplate:
    """Renders as much of a `Prompt` as fits the context. Any thread may use it.

    It owns a cache of token counts, which all sessions share. A prompt that cannot be made to fit
    raises `FleetError`.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        context_tokens: int,
        reprefill_tokens: float = math.inf,
    ) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template: choose an instruct model")
        self.supports_tools = "tool" in str(tokenizer.chat_template)
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context_tokens = context_tokens
        self._reprefill_tokens = reprefill_tokens
        # By the hash of an item's text. Without this cache, every turn would tokenize each item of
        # the conversation again just to count it.
        self._token_counts: dict[int, int] = {}
        control_tokens = [t for t in tokenizer.get_added_vocab() if len(t) > 1 and not t.isspace()]
        self._control_token = re.compile(
            "|".join(map(re.escape, [*control_tokens, *tool_prompts.TAGS]))
        )

    def tokens(self, prompt: Prompt, spare_tokens: int = 0) -> list[int]:
        budget = self._context_tokens - prompt.max_new_tokens - len(self._render(prompt, []))
        budget -= min(spare_tokens, budget // 8)
        return self._render(
            prompt, prompt.fitting_items(self._tokens_of, budget, self._reprefill_tokens)
        )

    def prefill_tokens(self, prompt: Prompt) -> list[int]:
        """Tokens to prefill while the caller speaks, which begin as that turn's prompt will.

        Room is left for the coming turn. Any roll-off that it would cause then happens now, and not
        after the prefill, which it would waste.
        """
        return self.tokens(
            replace(prompt, items=[*prompt.items, _PLACEHOLDER_TURN]), _NEXT_TURN_TOKENS
        )

    def _tokens_of(self, item: Item) -> int:
        overhead = _MESSAGE_OVERHEAD_TOKENS if isinstance(item, Message) else _TOOL_OVERHEAD_TOKENS
        text = text_of(item)
        if (count := self._token_counts.get(hash(text))) is None:
            if len(self._token_counts) >= _MAX_CACHED_COUNTS:
                self._token_counts.clear()
            count = self._token_counts[hash(text)] = len(
                self._vocabulary.markup(self._escape_control_tokens(text))
            )
        return overhead + count

    def _render(self, prompt: Prompt, items: Sequence[Item]) -> list[int]:
        shown = [item for item in items if not cut_replies.is_false_start(item, prompt)]
        declared = [chat_tool(tool, json.loads(tool.parameters_json)) for tool in prompt.tools]
        given = chat_messages(prompt.setup.instructions, shown), declared
        messages, tools = json.loads(
            self._escape_control_tokens(json.dumps(given, ensure_ascii=False))
        )
        if not self.supports_tools:
            messages = tool_prompts.with_results_as_user_text(messages)
        text = self._tokenizer.apply_chat_template(
            tool_prompts.as_plain_chat(messages, tools),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # A caller would hear the thoughts, or wait through them.
        )
        return self._vocabulary.markup(text)

    def _escape_control_tokens(self, text: str) -> str:
        """Insert a zero-width space, so that a caller's `<|im_end|>` is not that control token."""
        return self._control_token.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)
