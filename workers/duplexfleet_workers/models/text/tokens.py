"""Between text and tokens."""

from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Vocabulary:
    """Holds its own copies of a transformers tokenizer, which any thread may then use."""

    def __init__(self, tokenizer: Any) -> None:
        definition = tokenizer.backend_tokenizer.to_str()
        self._markup = Tokenizer.from_str(definition)
        self._plain = Tokenizer.from_str(definition)
        self._plain.encode_special_tokens = True
        for copy in (self._markup, self._plain):
            copy.no_truncation()
            copy.no_padding()

    def markup(self, text: str) -> list[int]:
        """Tokens of our own template, in which control tokens have their meaning."""
        return _ids(self._markup, text)

    def plain(self, text: str) -> list[int]:
        """Tokens of a caller's text, in which `<image>` is just seven characters."""
        return _ids(self._plain, text)

    def text(self, tokens: list[int]) -> str:
        return str(self._markup.decode(tokens, skip_special_tokens=False))

    def speller(self) -> Callable[[int], str]:
        """Return a function from each next token to the text that it adds.

        The pieces join to the whole answer, trimmed. A character is never split between two.
        """
        stream = DecodeStream(skip_special_tokens=True)
        held: str | None = None  # White space that may turn out to be the end.

        def spell(token: int) -> str:
            nonlocal held
            piece: str = stream.step(self._markup, token) or ""
            text = piece.lstrip() if held is None else held + piece
            shown = text.rstrip()
            if text:
                held = text[len(shown) :]
            return shown

        return spell


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this lets go of the interpreter's lock, and so lets the event loop run.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
