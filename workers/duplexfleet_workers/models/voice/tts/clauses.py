"""Cutting a stream of text into the pieces that are spoken one at a time."""

import re

_MAX_CHARS = 240
# The first clause decides how long the caller waits. Later ones sound better when longer, but until
# this many words are out, the caller has too little audio to cover the writing of a long sentence.
_OPENING_WORDS = 10
# The fewest words of a clause that ends at a comma or the like, and of one that ends without.
_FIRST_MIN_WORDS, _OPENING_MIN_WORDS = (1, 4), (4, 6)
_LATER_MIN_WORDS = 6

_SENTENCE_END = re.compile(
    r"""[.\u2026]["'\u201d\u2019)\]*]*(?=\s)|[!?]["'\u201d\u2019)\]*]*(?=\s|$)"""
    r"|[\u3002\uff01\uff1f]|\S(?=\s*\n)"
)
_CLAUSE_END = re.compile(r"[,;:](?=\s)|(?<=[^\W\d])[,;]$|[\u3001\uff0c\uff1b]|(?<!\d)\u2014")
# A speaker may pause before these words. "Of", "to" and "on" are left out, because they often
# belong to the word before them, and so is a preposition after a number, a form of "to be", or a
# verb such as that of "log in".
_PHRASE_END = re.compile(
    r"(?<=\w)(?= (?:and|but|or|because|so|that|which|who|when|where|while|if|until|unless) )"
    r'|(?<=[a-z][a-z"\u201d])(?<! is)(?<! be)(?<! are)(?<! was)(?<! were)(?<! been)'
    r"(?<!\blog)(?<!\bsign)(?<!\bcheck)(?<!\bfill)(?<!\bplug)(?<!\bcome)(?<!\blook)"
    r"(?= (?:in|at|by|for|from|with|without|during|after|before|between) )"
)
# "Yes," is over too soon to cover the making of the next clause, and the caller would hear a gap.
_OPENING_WORD = re.compile(r"\s*[A-Za-z]{1,9}[,;]")
_NOT_AN_END = re.compile(
    r"(?:(?:^|[\s.(])(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|approx|e\.g|i\.e|[A-Z]|Mio|Mrd|ca|Nr|bzw|Sra?)"
    r"|(?:^|\n)\s*\d+)\.$"
)
# Only what comes after one of these shows whether its full stop also ends the sentence.
_ABBREVIATION = re.compile(
    r"(?:(?<![^\W\d])(?:[ap]\.m|etc|No|Rs|[Ee]xt|Apt|Ave|Rd|Blvd|oz|lbs?|ft|sq|fl|tb?sp|min|hrs?)"
    r"|\b(?:Jan|Feb|Mar|Apr|Ju[nl]|Aug|Sept?|Oct|Nov|Dec|Mon|Tues?|Wed|Thu|Thurs|Fri|Sat|Sun)"
    r")\.$"
)
_NEW_SENTENCE = re.compile(r"\s*\n|\s+[A-Z][^A-Z]")
# These languages write an ordinal with a full stop, as in "am 3. Oktober".
_DOTTED_ORDINAL_LANGUAGES = "cs", "da", "de", "et", "fi", "hr", "hu", "no", "pl", "sk", "sl", "tr"
_DOTTED_ORDINAL = re.compile(r"(?<![\d.,:])\d\d?\.$")
_LINK = re.compile(r"\[([^\]]*)\]\([^)]*\)")
_MANY_DOTS = re.compile(r"(?:\w+\.){6,}")  # A long abbreviation overruns a buffer in espeak.
_TEX_FRACTION = re.compile(r"\\d?frac\{([^{}]*)\}\{([^{}]*)\}")
_TIMES = re.compile(r"(?<=\d)\*(?=\d)|(?<=\S) \* |\\(?:times|cdot)\b")
_EMPHASIS = re.compile(r"(?<!\w)[*`]+|[*`]+(?!\w)")
# Bullets, other Markdown and TeX, pictographs, control characters, and the brackets that Piper
# takes as phonemes. A "#" or "~" before a number has a meaning.
_UNSPOKEN = re.compile(
    r"(?m)^\s*[-+>\u2013]\s|-{2,}(?![-\d])|\\(?:[()]|text\b)?|[#~](?! ?[$\u20ac\u00a3]?\d)|#(?= )"
    r"|(?<![\w.])_|_(?![\w.]*@)"
    r"|[*`|{}\[\]\x00-\x1f\u2022\u2190-\u21ff\u2300-\u2bff\ufe0f\U0001f000-\U0001faff]"
)
# The minus sign, two hyphens, the fraction slash, and the subscripts of chemical formulas.
_PLAIN_FORMS = str.maketrans("\u2212\u2010\u2011\u2044₀₁₂₃₄₅₆₇₈₉", "---/0123456789")


class ClauseSplitter:
    """Buffers one reply's text until a clause is whole. The clauses join to exactly that text."""

    def __init__(self, language: str = "") -> None:
        self._has_dotted_ordinals = language in _DOTTED_ORDINAL_LANGUAGES
        self._text = ""
        self._words_out = 0

    def feed(self, text: str) -> list[str]:
        self._text += text
        clauses = []
        while end := self._first_end(self._text[: _MAX_CHARS + 1]):
            clauses.append(self._text[:end])
            self._text = self._text[end:]
            self._words_out += len(clauses[-1].split())
        return clauses

    def flush(self) -> list[str]:
        rest, self._text = self._text, ""
        return [rest] if rest else []

    def _first_end(self, text: str) -> int:
        def ends(pattern: re.Pattern[str], min_words: int) -> list[int]:
            found = (match.end() for match in pattern.finditer(text))
            return [end for end in found if len(text[:end].split()) >= min_words]

        found = [end for end in ends(_SENTENCE_END, 1) if self._ends_sentence(text, end)]
        clause_words, phrase_words = _OPENING_MIN_WORDS if self._words_out else _FIRST_MIN_WORDS
        if self._words_out < _OPENING_WORDS:
            found += ends(_PHRASE_END, phrase_words)
            found += [
                end
                for end in ends(_CLAUSE_END, clause_words)
                if not _OPENING_WORD.fullmatch(text[:end])
            ]
        else:
            found += ends(_CLAUSE_END, _LATER_MIN_WORDS)
        if found or len(text) <= _MAX_CHARS:
            return min(found, default=0)
        return max(text.rfind(" "), 0) or _MAX_CHARS

    def _ends_sentence(self, text: str, end: int) -> bool:
        clause, rest = text[:end], text[end:]
        if _NOT_AN_END.search(clause):
            return False
        if self._has_dotted_ordinals and _DOTTED_ORDINAL.search(clause):
            return rest.startswith("\n")
        return not _ABBREVIATION.search(clause) or bool(_NEW_SENTENCE.match(rest))


def speakable(clause: str) -> str:
    """The clause without markup and symbols that must not be read out, or "" if no word is left."""
    text = _LINK.sub(r"\1", clause).translate(_PLAIN_FORMS)
    text = _TIMES.sub(" \u00d7 ", _TEX_FRACTION.sub(r" \1/\2", text))
    text = _MANY_DOTS.sub(lambda run: run[0].replace(".", " "), text)
    text = " ".join(_UNSPOKEN.sub(" ", _EMPHASIS.sub("", text)).split())
    return text if any(map(str.isalnum, text)) else ""
