"""Cutting a stream of text into the pieces that are spoken one at a time."""

import re

_MAX_CHARS = 240
# The first clause decides how long the caller waits. Later ones sound better when longer.
_FIRST_CLAUSE_WORDS, _LATER_CLAUSE_WORDS = 1, 6
_FIRST_PHRASE_WORDS = 4

_SENTENCE_END = re.compile(
    r"""[.\u2026]["'\u201d\u2019)\]*]*(?=\s)|[!?]["'\u201d\u2019)\]*]*(?=\s|$)"""
    r"|[\u3002\uff01\uff1f]|\S(?=\s*\n)"
)
_CLAUSE_END = re.compile(r"[,;:](?=\s)|(?<=[^\W\d])[,;]$|[\u3001\uff0c\uff1b\u2014]")
_BEFORE_LINKING_WORD = re.compile(r"(?<=\w)(?= (?:and|but|or|because|so|that|which|when|while) )")
_NOT_AN_END = re.compile(
    r"(?:(?:^|[\s.(])(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|approx|e\.g|i\.e|[A-Z])|(?:^|\n)\s*\d+)\.$"
)
_LINK = re.compile(r"\[([^\]]*)\]\([^)]*\)")
_MANY_DOTS = re.compile(r"(?:\w+\.){6,}")  # A long abbreviation overruns a buffer in espeak.
# Markdown, pictographs, control characters, and the brackets that Piper takes as phonemes.
_UNSPOKEN = re.compile(
    r"(?m)^\s*-\s|[*_`#~|\[\]\x00-\x1f\u2190-\u21ff\u2300-\u2bff\ufe0f\U0001f000-\U0001faff]"
)


class Clauses:
    """The clauses join to exactly the text that was fed."""

    def __init__(self) -> None:
        self._text = ""
        self._is_first = True

    def feed(self, text: str) -> list[str]:
        self._text += text
        clauses = []
        while end := self._first_end(self._text[: _MAX_CHARS + 1]):
            clauses.append(self._text[:end])
            self._text, self._is_first = self._text[end:], False
        return clauses

    def flush(self) -> list[str]:
        rest, self._text = self._text, ""
        return [rest] if rest else []

    def _first_end(self, text: str) -> int:
        def ends(pattern: re.Pattern[str], min_words: int) -> list[int]:
            found = (match.end() for match in pattern.finditer(text))
            return [end for end in found if len(text[:end].split()) >= min_words]

        found = [end for end in ends(_SENTENCE_END, 1) if not _NOT_AN_END.search(text[:end])]
        if self._is_first:
            found += ends(_CLAUSE_END, _FIRST_CLAUSE_WORDS)
            found += ends(_BEFORE_LINKING_WORD, _FIRST_PHRASE_WORDS)
        else:
            found += ends(_CLAUSE_END, _LATER_CLAUSE_WORDS)
        if found or len(text) <= _MAX_CHARS:
            return min(found, default=0)
        return max(text.rfind(" "), 0) or _MAX_CHARS


def speakable(clause: str) -> str:
    """Empty if there is nothing in it to say."""
    text = _LINK.sub(r"\1", clause).replace("\u2212", "-").replace(" * ", " \u00d7 ")
    text = _MANY_DOTS.sub(lambda run: run[0].replace(".", " "), text)
    text = " ".join(_UNSPOKEN.sub(" ", text).split())
    return text if any(map(str.isalnum, text)) else ""
