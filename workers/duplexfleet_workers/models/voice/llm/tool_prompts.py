"""Tool calls as text, for a language model that runs here.

Every model is told of its tools in the `<tool_call>` convention that Qwen, Hermes and SmolLM are
trained on, whether or not its own template knows of tools.
"""

import json  # The exact text that it writes becomes the model's tokens.
from typing import Any

from duplexfleet.conversation import Tool
from duplexfleet_workers.models.voice.prompt import ChatMessage

CALL_BEGINS = "<tool_call>"
BEFORE_NAME = CALL_BEGINS + '\n{"name":'
BEFORE_ARGUMENTS = ', "arguments":'
CALL_ENDS = "}\n</tool_call>"
TAGS = CALL_BEGINS, "</tool_call>", "<tool_response>", "</tool_response>"

_SMOLLM2_1_7B = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
}
_SMOLLM2_CONTEXT_TOKENS = 8192  # The first SmolLM has the same sizes but for this, and no tools.


def is_smollm2_1_7b(config: Any) -> bool:
    """That model chooses tools, although nothing in its files says so. Its sizes give it away.

    It must still get their results as the user's words: shown its own call, it only repeats it.
    """
    has_its_sizes = all(getattr(config, key, None) == size for key, size in _SMOLLM2_1_7B.items())
    return has_its_sizes and config.max_position_embeddings >= _SMOLLM2_CONTEXT_TOKENS


def as_plain_chat(messages: list[ChatMessage], tools: list[dict[str, Any]]) -> list[ChatMessage]:
    """Write tools, calls and results into the text of system, user and assistant messages."""
    plain: list[ChatMessage] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        elif role == "system" and tools:
            parts.append(_tool_instructions(tools))
        for call in message.get("tool_calls", ()):
            name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
            parts.append(f"{BEFORE_NAME} {name}{BEFORE_ARGUMENTS} {arguments}{CALL_ENDS}")
        if plain and plain[-1]["role"] == role:
            parts.insert(0, plain.pop()["content"])
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools and not (plain and plain[0]["role"] == "system"):
        plain.insert(0, {"role": "system", "content": _tool_instructions(tools).lstrip()})
    return plain


def with_results_as_user_text(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Leave out tool calls, and give their results as the user's words.

    This is for a model that is not trained on tools, which would only repeat a call that it saw.
    """
    names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    rewritten = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            name = names[message["tool_call_id"]]
            role, text = "user", f"\nResult of {name}: {text}\n\nTell me this in a sentence."
        if text:
            rewritten.append({"role": role, "content": text})
    return rewritten


def _tool_instructions(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        f"\n# Tools\n\nThese functions are at hand:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write:\n{BEFORE_NAME} <name>{BEFORE_ARGUMENTS} <JSON object>{CALL_ENDS}"
    )


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """The tool's schema, which forbids undeclared arguments unless the tool itself allows them."""
    schema: dict[str, Any] = {"type": "object", **json.loads(tool.parameters_json)}
    if schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
        schema.setdefault("additionalProperties", False)
    return schema


class ToolCallDetector:
    """Passes streamed text on up to `CALL_BEGINS`, and buffers what may begin that tag."""

    def __init__(self) -> None:
        self.has_seen_call = False
        self._buffered = ""

    def feed(self, piece: str) -> str:
        text, tag, _ = (self._buffered + piece).partition(CALL_BEGINS)
        if tag:
            self.has_seen_call, self._buffered = True, ""
            return text.rstrip()
        at = text.rfind("<")
        shown = text[:at].rstrip() if at >= 0 and CALL_BEGINS.startswith(text[at:]) else text
        self._buffered = text[len(shown) :]
        return shown

    def flush(self) -> str:
        buffered, self._buffered = self._buffered, ""
        return buffered
