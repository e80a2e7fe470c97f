"""What a model is asked to answer, and how much of it fits the model's context."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pybase64

from duplexfleet.conversation import Item, Message, Picture, Setup, Tool, ToolCall, ToolResult
from duplexfleet.errors import Code, FleetError
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.caller_wait import CallerWait

ChatMessage = dict[str, Any]

MAX_PICTURES = 3
WARM_UP_TEXT = "Are you ready?"
# Chat templates want the user to speak first, and servers want the user to have spoken last.
_OPENING_CUE = "(The call has begun.)"
_CONTINUING_CUE = "(Go on.)"


@dataclass
class RollOffPoint:
    """The last item that rolled off, so that a session's next prompt begins at the same place."""

    after_id: str | None = None

    def first_kept_index(self, items: Sequence[Item]) -> int:
        """The index after that item, or 0 if there is none or it has since been deleted."""
        return next((at for at in range(1, len(items)) if items[at - 1].id == self.after_id), 0)


@dataclass(frozen=True)
class Prompt:
    """All that a `ReplyModel` is given for one reply. `items` may be more than fits its context."""

    setup: Setup  # With the worker's instructions and voice filled in.
    items: Sequence[Item]
    max_new_tokens: int
    # The audio of the newest spoken turns at 16 kHz, by item id, for a model that `listens`. Older
    # turns have only their transcripts.
    recordings: Mapping[str, Samples] = field(default_factory=dict)
    is_aside: bool = False  # An out-of-band response, whose output stays out of the conversation.
    roll_off: RollOffPoint = field(default_factory=RollOffPoint)
    wait: CallerWait = field(default_factory=CallerWait, compare=False, repr=False)
    cut_reply_ids: frozenset[str] = frozenset()  # The caller heard only a part of these items.

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools that the model may call in this reply."""
        setup = self.setup
        if setup.tool_choice == "none":
            return ()
        return tuple(tool for tool in setup.tools if setup.required_tool in ("", tool.name))

    @property
    def has_pictures(self) -> bool:
        return any(map(pictures_of, self.items))

    def without_pictures(self) -> "Prompt":
        items = [item.but(pictures=()) if pictures_of(item) else item for item in self.items]
        return replace(self, items=items)

    def fitting_items(
        self,
        tokens_of: Callable[[Item], int],
        budget_tokens: int,
        reprefill_tokens: float = math.inf,
    ) -> list[Item]:
        """The leading system messages and the newest items, within `budget_tokens`.

        Old turns roll off several at a time, and `roll_off` is moved past them. So from turn to
        turn the prompt mostly only grows, and a KV cache of its start stays valid.

        A roll-off changes the prompt's start, so all that is kept must be prefilled again. At most
        `retention_ratio` of the budget is kept. Unless the caller has set that ratio, turns before
        the last two are kept only within `reprefill_tokens`.

        Raises `FleetError` if what may not roll off is over the budget.
        """
        pinned = list(itertools.takewhile(is_system, self.items))
        rest = self.items[len(pinned) :]
        budget = min(budget_tokens, self.setup.max_history_tokens or budget_tokens)
        budget -= sum(map(tokens_of, pinned))
        tokens_before = [0, *itertools.accumulate(map(tokens_of, rest))]
        retained_tokens = budget * self.setup.retention_ratio
        if self.setup.retention_ratio != Setup().retention_ratio:
            reprefill_tokens = math.inf
        start = self.roll_off.first_kept_index(rest) if self.setup.rolls_off else 0
        # Each item is added as if it had just arrived, so that the roll-offs fall where they would
        # have if there had been a prompt after every item.
        for end in range(start + 1, len(rest) + 1):
            if self.setup.rolls_off and tokens_before[end] - tokens_before[start] > budget:
                user_indexes = [at for at in range(start, end) if _is_user(rest[at])]
                turn_starts = [
                    at for at in user_indexes if at == start or not _is_user(rest[at - 1])
                ]
                two_turns_tokens = (
                    tokens_before[end] - tokens_before[min(turn_starts[-2:], default=start)]
                )
                max_kept_tokens = min(retained_tokens, max(reprefill_tokens, two_turns_tokens))
                fitting = (
                    at
                    for at in user_indexes
                    if tokens_before[end] - tokens_before[at] <= max_kept_tokens
                )
                start = next(fitting, None) or _fallback_start(
                    user_indexes, tokens_before[: end + 1], budget
                )
        if start and start == len(rest) - 1 and isinstance(rest[start], ToolResult):
            start -= 1  # A tool's result means nothing without its call.
        if (over := tokens_before[-1] - tokens_before[start] - budget) > 0:
            what = "last turn" if self.setup.rolls_off else "conversation"
            message = f"the instructions and the {what} are {over} tokens over the context's limit"
            field = None if self.setup.rolls_off else "truncation"
            raise FleetError(Code.LIMIT_EXCEEDED, message, field)
        self.roll_off.after_id = rest[start - 1].id if start else None
        return [*pinned, *rest[start:]]


def _fallback_start(user_indexes: list[int], tokens_before: list[int], budget: int) -> int:
    """The start of the newest turn; or, if that alone is too long, as much as fits of it."""
    newest = len(tokens_before) - 2
    return next(
        (
            at
            for at in range(max(user_indexes, default=0), newest)
            if tokens_before[-1] - tokens_before[at] <= budget
        ),
        newest,
    )


def is_system(item: Item) -> bool:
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


def pictures_of(item: Item) -> tuple[Picture, ...]:
    return item.pictures if isinstance(item, Message) else ()


def _move_calls_to_late_results(items: Sequence[Item]) -> list[Item]:
    """If messages came between a tool call and its result, move the call to just before the result.

    Chat templates need the pair side by side. Moving the result back instead would hide from the
    model that the result is new.
    """
    moved: list[Item] = []
    calls_at: dict[str, int] = {}
    vacated: set[int] = set()
    last_message_at = -1
    for item in items:
        if isinstance(item, Message):
            last_message_at = len(moved)
        elif isinstance(item, ToolCall):
            calls_at[item.call_id] = len(moved)
        elif (at := calls_at.pop(item.call_id, len(moved))) < last_message_at:
            vacated.add(at)
            moved.append(moved[at])
        moved.append(item)
    return [item for at, item in enumerate(moved) if at not in vacated]


def chat_tool(tool: Tool, parameters: object) -> dict[str, Any]:
    """A tool in the form of OpenAI's chat API. `parameters` is its schema, parsed or raw."""
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def chat_messages(instructions: str, items: Sequence[Item]) -> list[ChatMessage]:
    """The items in the form of OpenAI's chat API, within the rules that chat templates enforce.

    The one system message comes first, and then the user's. Roles alternate, calls and results come
    in pairs, and the assistant's is never last. A message with pictures has a list as its content.
    """
    results = {item.call_id: item.output for item in items if isinstance(item, ToolResult)}
    pinned = list(itertools.takewhile(is_system, items))
    system = "\n\n".join(filter(None, [instructions, *map(text_of, pinned)]))
    messages: list[ChatMessage] = [{"role": "system", "content": system}] if system else []
    tool_messages: list[ChatMessage] = []  # The results of the last message's tool calls.
    pictures: dict[int, list[Picture]] = {}  # By the index of their message.

    def extend(role: str, text: str) -> ChatMessage:
        if role == "assistant" and len(messages) == bool(system):
            extend("user", _OPENING_CUE)
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": ""})
        messages[-1]["content"] = "\n".join(filter(None, (messages[-1]["content"], text)))
        return messages[-1]

    for item in _move_calls_to_late_results(items[len(pinned) :]):
        if isinstance(item, ToolCall) and item.call_id in results:
            function = {"name": item.name, "arguments": item.arguments or "{}"}
            call = {"id": item.call_id, "type": "function", "function": function}
            extend("assistant", "").setdefault("tool_calls", []).append(call)
            output = results.pop(item.call_id)
            tool_messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            continue
        messages += tool_messages
        tool_messages = []
        if isinstance(item, Message) and (item.words or item.pictures):
            extend("assistant" if item.role == "assistant" else "user", item.words)
            if item.pictures:
                pictures.setdefault(len(messages) - 1, []).extend(item.pictures)
    messages += tool_messages
    if len(messages) == bool(system):
        extend("user", _OPENING_CUE)
    elif messages[-1]["role"] == "assistant":
        extend("user", _CONTINUING_CUE)
    for at, shown in pictures.items():
        text_parts = [{"type": "text", "text": text}] if (text := messages[at]["content"]) else []
        messages[at]["content"] = [*map(_picture_part, shown), *text_parts]
    return messages


def _picture_part(picture: Picture) -> dict[str, Any]:
    url = f"data:{picture.media_type};base64,{pybase64.b64encode_as_string(picture.data)}"
    return {"type": "image_url", "image_url": {"url": url}}
