"""Changes to input text: those that a toolkit makes, and repairs of forms that a model lacks."""

import re
import unicodedata
from collections.abc import Callable, Container
from functools import partial
from typing import Literal

from rnnserve.tokenizers.base import BYTE_PIECE

Split = Callable[[str], list[str]]

_CONTROL_SPACES = frozenset("\t\n\v\f\r\x1c\x1d\x1e\x1f\x85")
_PLAIN_QUOTES = str.maketrans("’“”", '\'""')
_PARTS = re.compile(r"\S{1,512}|\s+")
_SPACES = re.compile("[ \u3000]+")
_SPACE_BEFORE_PUNCTUATION = re.compile(" (?=[?!,.:])")

# Mildest first, since a vocabulary may hold a composed word with its non-breaking space.
_REPAIRS: tuple[Callable[[str], str], ...] = (
    lambda word: _normalize("NFC", word),
    partial(re.compile("[\ufeff\u200b\u2060]").sub, ""),
    lambda word: " ".join(word.split()),
)


def joeynmt_input(text: str) -> str:
    return joeynmt_spacing(_normalize("NFKC", text).translate(_PLAIN_QUOTES))


def joeynmt_spacing(text: str) -> str:
    text = _SPACES.sub(" ", text.replace("\u200b", ""))
    return _SPACE_BEFORE_PUNCTUATION.sub("", text).strip()


def is_plain(text: str) -> bool:
    """Whether no repair could change it. Of all white space, only U+0020 is printable."""
    return text.isprintable() and unicodedata.is_normalized("NFC", text)


def repair(text: str, split: Split, vocabulary: Container[str]) -> str:
    """Composes accents and replaces odd spaces, in those words only where the model lacks them."""
    words = []
    for word in text.split(" "):
        repaired = word if is_plain(word) else _repair_word(word, split, vocabulary)
        if repaired or not word:
            words.append(repaired)
    return " ".join(words).strip()


def _normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """In parts, because ordering a run of accents takes quadratic time."""
    return "".join(unicodedata.normalize(form, part) for part in _PARTS.findall(text))


def _repair_word(word: str, split: Split, vocabulary: Container[str]) -> str:
    def unknown_of(pieces: list[str]) -> list[str]:
        return [p for p in pieces if p not in vocabulary or BYTE_PIECE.fullmatch(p)]

    for change in _REPAIRS:
        changed = change(word)
        if changed == word:
            continue
        removed, pieces = set(word) - set(changed), split(word)
        unknown = unknown_of(pieces)
        # Some tokenizers drop a tab, and so join the words around it.
        dropped = not (removed & _CONTROL_SPACES).issubset("".join(pieces))
        to_blame = any(BYTE_PIECE.fullmatch(p) or not removed.isdisjoint(p) for p in unknown)
        if dropped or to_blame or (unknown and len(unknown_of(split(changed))) < len(unknown)):
            word = changed
    return word
