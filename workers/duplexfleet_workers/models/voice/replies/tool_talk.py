"""Tool calls as text, for a language model that runs here.

Every model is told of its tools in the `<tool_call>` convention that Qwen, Hermes and SmolLM are
trained on, whether or not its own template knows of tools.
"""

import json
from typing import Any

from duplexfleet.conversation import Tool
from duplexfleet_workers.models.voice.replies.prompt import ChatMessage

CALL_BEGINS = "<tool_call>"
BEFORE_NAME = CALL_BEGINS + '\n{"name":'
BEFORE_ARGUMENTS = ', "arguments":'
CALL_ENDS = "}\n</tool_call>"
TAGS = CALL_BEGINS, "</tool_call>", "<tool_response>", "</tool_response>"


def as_plain_chat(messages: list[ChatMessage], tools: list[dict[str, Any]]) -> list[ChatMessage]:
    """Only system, user and assistant messages, each with only its text."""
    plain: list[ChatMessage] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        elif role == "system" and tools:
            parts.append(_guide(tools))
        for call in message.get("tool_calls", ()):
            name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
            parts.append(f"{BEFORE_NAME} {name}{BEFORE_ARGUMENTS} {arguments}{CALL_ENDS}")
        if plain and plain[-1]["role"] == role:
            parts.insert(0, plain.pop()["content"])
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools and not (plain and plain[0]["role"] == "system"):
        plain.insert(0, {"role": "system", "content": _guide(tools).lstrip()})
    return plain


def with_calls_retold(messages: list[ChatMessage]) -> list[ChatMessage]:
    """For a model that is not trained on tools. Shown a call of its own, it only repeats it."""
    names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    retold = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            name = names[message["tool_call_id"]]
            role, text = "user", f"\nResult of {name}: {text}\n\nTell me this in a sentence."
        if text:
            retold.append({"role": role, "content": text})
    return retold


def _guide(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        f"\n# Tools\n\nThese functions are at hand:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write:\n{BEFORE_NAME} <name>{BEFORE_ARGUMENTS} <JSON object>{CALL_ENDS}"
    )


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """Unless the tool allows them, a model may not make up arguments."""
    schema: dict[str, Any] = {"type": "object", **json.loads(tool.parameters_json)}
    if schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
        schema.setdefault("additionalProperties", False)
    return schema


class CallWatch:
    """Passes text on, except for the tag that begins a call and whatever may turn out to be it."""

    def __init__(self) -> None:
        self.has_seen_call = False
        self._held = ""

    def feed(self, piece: str) -> str:
        text, tag, _ = (self._held + piece).partition(CALL_BEGINS)
        if tag:
            self.has_seen_call, self._held = True, ""
            return text.rstrip()
        at = text.rfind("<")
        shown = text[:at].rstrip() if at >= 0 and CALL_BEGINS.startswith(text[at:]) else text
        self._held = text[len(shown) :]
        return shown

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
