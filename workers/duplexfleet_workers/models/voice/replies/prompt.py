"""What a model is asked to answer, and how much of it fits."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from duplexfleet.conversation import Item, Message, Setup, Tool, ToolCall, ToolResult
from duplexfleet.errors import Code, FleetError
from duplexfleet.media.audio import Samples

ChatMessage = dict[str, Any]


@dataclass
class Cut:
    """Where a conversation was last cut, so that its next prompt begins at the same place."""

    after_id: str | None = None

    def place_in(self, items: Sequence[Item]) -> int:
        return next((at for at in range(1, len(items)) if items[at - 1].id == self.after_id), 0)


@dataclass(frozen=True)
class Prompt:
    setup: Setup  # With the worker's instructions and voice filled in.
    items: Sequence[Item]
    max_new_tokens: int
    # The newest spoken turns at 16 kHz, by item id. Of the others only the transcript is left.
    recordings: Mapping[str, Samples] = field(default_factory=dict)
    is_aside: bool = False  # The conversation will not go on from here.
    cut: Cut = field(default_factory=Cut)

    @property
    def tools(self) -> tuple[Tool, ...]:
        """Those that the model may call."""
        setup = self.setup
        if setup.tool_choice == "none":
            return ()
        return tuple(tool for tool in setup.tools if setup.required_tool in ("", tool.name))

    def fitted(
        self, tokens_of: Callable[[Item], int], room_tokens: int, reread_tokens: float = math.inf
    ) -> list[Item]:
        """The items that fit beside the instructions and the answer. The oldest turns roll off.

        They go several at a time, and `cut` is moved past them. So from turn to turn the prompt
        mostly only grows, and a cache of its start stays good. What is left after a cut has to be
        read again: unless the caller says how much, that is the last two turns, and earlier ones
        only within `reread_tokens`.
        """
        pinned = list(itertools.takewhile(_is_system, self.items))
        rest = self.items[len(pinned) :]
        room = min(room_tokens, self.setup.max_history_tokens or room_tokens)
        room -= sum(map(tokens_of, pinned))
        before = [0, *itertools.accumulate(map(tokens_of, rest))]
        keep = room * self.setup.retention_ratio
        if self.setup.retention_ratio != Setup().retention_ratio:
            reread_tokens = math.inf
        start = self.cut.place_in(rest) if self.setup.rolls_off else 0
        for end in range(start + 1, len(rest) + 1):
            if self.setup.rolls_off and before[end] - before[start] > room:
                cuts = [at for at in range(start, end) if _is_user(rest[at])]
                turns = [at for at in cuts if at == start or not _is_user(rest[at - 1])]
                two_turns_tokens = before[end] - before[min(turns[-2:], default=start)]
                most = min(keep, max(reread_tokens, two_turns_tokens))
                fitting = (at for at in cuts if before[end] - before[at] <= most)
                start = next(fitting, None) or _last_cut(cuts, before[: end + 1], room)
        if start and start == len(rest) - 1 and isinstance(rest[start], ToolResult):
            start -= 1  # It means nothing without its call.
        if (over := before[-1] - before[start] - room) > 0:
            what = "last turn" if self.setup.rolls_off else "conversation"
            message = f"the instructions and the {what} are {over} tokens over the context's limit"
            raise FleetError(Code.LIMIT_EXCEEDED, message)
        self.cut.after_id = rest[start - 1].id if start else None
        return [*pinned, *rest[start:]]


def _last_cut(cuts: list[int], before: list[int], room: int) -> int:
    """The start of the newest turn; or, if that alone is too long, as much as fits of it."""
    newest = len(before) - 2
    return next(
        (at for at in range(max(cuts, default=0), newest) if before[-1] - before[at] <= room),
        newest,
    )


def _is_system(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "system"


def _is_user(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "user"


def text_of(item: Item) -> str:
    match item:
        case Message():
            return item.words
        case ToolCall():
            return f"{item.name} {item.arguments}"
        case ToolResult():
            return item.output


def _with_late_calls_moved(items: Sequence[Item]) -> list[Item]:
    """If the talk went on while a tool ran, the call goes where its result came, as news."""
    moved: list[Item] = []
    calls_at: dict[str, int] = {}
    left: set[int] = set()
    last_message_at = -1
    for item in items:
        if isinstance(item, Message):
            last_message_at = len(moved)
        elif isinstance(item, ToolCall):
            calls_at[item.call_id] = len(moved)
        elif (at := calls_at.pop(item.call_id, len(moved))) < last_message_at:
            left.add(at)
            moved.append(moved[at])
        moved.append(item)
    return [item for at, item in enumerate(moved) if at not in left]


def chat_tool(tool: Tool, parameters: object) -> dict[str, Any]:
    """In the form of OpenAI's chat API. `parameters` is its schema, parsed or raw."""
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def chat_messages(instructions: str, items: Sequence[Item]) -> list[ChatMessage]:
    """In the form of OpenAI's chat API, and within the rules that chat templates enforce.

    Roles alternate, the one system message comes first, and calls and results come in pairs.
    """
    results = {item.call_id: item.output for item in items if isinstance(item, ToolResult)}
    pinned = list(itertools.takewhile(_is_system, items))
    system = "\n\n".join(filter(None, [instructions, *map(text_of, pinned)]))
    messages: list[ChatMessage] = [{"role": "system", "content": system}] if system else []
    answers: list[ChatMessage] = []  # To the calls of the last message.

    def extend(role: str, text: str) -> ChatMessage:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": ""})
        messages[-1]["content"] = "\n".join(filter(None, (messages[-1]["content"], text)))
        return messages[-1]

    for item in _with_late_calls_moved(items[len(pinned) :]):
        if isinstance(item, ToolCall) and item.call_id in results:
            function = {"name": item.name, "arguments": item.arguments or "{}"}
            call = {"id": item.call_id, "type": "function", "function": function}
            extend("assistant", "").setdefault("tool_calls", []).append(call)
            output = results.pop(item.call_id)
            answers.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            continue
        messages += answers
        answers = []
        if isinstance(item, Message) and item.words:
            extend("assistant" if item.role == "assistant" else "user", item.words)
    return messages + answers
