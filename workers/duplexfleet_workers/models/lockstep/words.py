"""Between the model's text tokens and words."""

import codecs
import zlib
from pathlib import Path
from typing import Protocol

from sentencepiece import SentencePieceProcessor

_FIRST_WORD_TOKEN = 4  # Before it: the end of padding, the two ends of a text, and padding.
_TOKEN_COUNT = 32_000


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...


class SentencePieces:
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
        if self._pieces.is_byte(token):  # As <0xC3>.
            return bytes([int(piece[1:-1], 16)])
        return piece.replace("\u2581", " ").encode()


class Nonsense:
    """For random weights, whose tokens mean nothing. Each is shown as its number."""

    def encode(self, text: str) -> list[int]:
        choices = _TOKEN_COUNT - _FIRST_WORD_TOKEN
        return [_FIRST_WORD_TOKEN + zlib.crc32(word.encode()) % choices for word in text.split()]

    def bytes_of(self, token: int) -> bytes:
        return b" random%d" % token


class Speller:
    """One call's text. A character that takes several tokens comes with the last of them."""

    def __init__(self, tokenizer: Tokenizer, unspelt: bytes = b"") -> None:
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters.setstate((unspelt, 0))

    @property
    def unspelt(self) -> bytes:
        """The start of a character whose end is yet to come."""
        return self._characters.getstate()[0]

    def __call__(self, token: int) -> str:
        if token < _FIRST_WORD_TOKEN:
            return ""
        return self._characters.decode(self._tokenizer.bytes_of(token))
