"""What each kind of tokenizer does, and the manifest's `settings` that all of them share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Mark = Annotated[str, Meta(min_length=1)]

BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's spelling of an unknown character


class TokenizerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Those that every tokenizer has. Each splitter's module adds its own."""

    # What parts words: a run of U+0020, each U+0020 (so two leave an empty word), any white space.
    split: Literal["spaces", "space", "whitespace"] = "spaces"
    protected: tuple[Mark, ...] = ()  # tokens that stay whole wherever the text spells them
    hidden: tuple[str, ...] = ()  # tokens that are never printed
    empty: str = ""  # printed when the model says nothing
    normalize: bool = False  # JoeyNMT's: NFKC, plain quotes, no space before punctuation
    language: str | None = None  # for splitting documents; the default is that of Moses, or English
    moses_escape: bool = True
    moses_dashes: bool = False
    moses_detokenize: bool = True


class SubwordSettings(TokenizerSettings, frozen=True, kw_only=True):
    restrict: bool = False  # pieces outside the side's vocabulary are split further
    allowed: tuple[str, ...] = ()  # likewise, for pieces outside this list


class Splitter(ABC):
    """Cuts text into pieces, and joins pieces into text.

    A constructor raises ValueError if its settings or its subword model are unusable.
    """

    settings: TokenizerSettings

    def __init__(self, settings: dict[str, Any], tokens: Sequence[str], subwords: bytes | None):
        self.settings = msgspec.convert(settings, TokenizerSettings)

    @abstractmethod
    def split(self, text: str) -> list[str]: ...

    @abstractmethod
    def join(self, pieces: list[str]) -> str: ...

    def settled(self, pieces: list[str]) -> int:
        """How many of these pieces join to a text that no later piece can change."""
        count = len(pieces)
        while count and BYTE_PIECE.fullmatch(pieces[count - 1]):
            count -= 1
        return count

    def adopt(self, text: str, starts_word: bool, previous: str | None) -> str:
        """A piece that prints as `text`, which is copied from the source."""
        return text


def allowed_pieces(settings: SubwordSettings, tokens: Sequence[str]) -> Collection[str]:
    """Empty if every piece of the subword model is allowed."""
    return frozenset(settings.allowed or (tokens if settings.restrict else ()))


def required(subwords: bytes | None) -> bytes:
    if not subwords:
        raise ValueError("its subword model is missing or empty")
    return subwords
