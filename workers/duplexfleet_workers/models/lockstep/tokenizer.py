"""Converting between text and the model's text tokens."""

import codecs
import zlib
from pathlib import Path
from typing import Protocol

from sentencepiece import SentencePieceProcessor

_FIRST_WORD_TOKEN = 4  # Tokens 0 to 3 are end of padding, start of text, end of text and padding.
_TOKEN_COUNT = 32_000


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...


class SentencePieceTokenizer:
    def __init__(self, file: Path) -> None:
        self._pieces = SentencePieceProcessor()
        try:
            self._pieces.load_from_serialized_proto(file.read_bytes())
        except RuntimeError as error:
            raise ValueError(f"{file.name} is damaged") from error

    def encode(self, text: str) -> list[int]:
        return list(self._pieces.encode(text))

    def bytes_of(self, token: int) -> bytes:
        if token >= self._pieces.get_piece_size():
            return b""
        piece: str = self._pieces.id_to_piece(token)
        if self._pieces.is_byte(token):  # A byte piece is spelt like <0xC3>.
            return bytes([int(piece[1:-1], 16)])
        return piece.replace("\u2581", " ").encode()


class PlaceholderTokenizer:
    """For a model whose text, if it makes any, means nothing. A token is shown as its number."""

    def encode(self, text: str) -> list[int]:
        choices = _TOKEN_COUNT - _FIRST_WORD_TOKEN
        return [_FIRST_WORD_TOKEN + zlib.crc32(word.encode()) % choices for word in text.split()]

    def bytes_of(self, token: int) -> bytes:
        return b" random%d" % token


class Detokenizer:
    """Decodes one call's tokens. A character that spans several comes out with the last of them."""

    def __init__(self, tokenizer: Tokenizer, pending_bytes: bytes = b"") -> None:
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters.setstate((pending_bytes, 0))

    @property
    def pending_bytes(self) -> bytes:
        """The first bytes of a character that is not complete yet."""
        return self._characters.getstate()[0]

    def __call__(self, token: int) -> str:
        if token < _FIRST_WORD_TOKEN:
            return ""
        return self._characters.decode(self._tokenizer.bytes_of(token))
