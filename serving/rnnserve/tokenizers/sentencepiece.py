"""SentencePiece. Pieces travel as strings, since a toolkit numbers them in its own way."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import msgspec
from sentencepiece import SentencePieceProcessor

from rnnserve.tokenizers.base import (
    NEWLINE,
    Splitter,
    SubwordSettings,
    allowed_pieces,
    reads_newline,
    required,
)

SPACE = "▁"


class SentencePieceSettings(SubwordSettings, frozen=True, kw_only=True):
    strip: bool = False  # of the output, where an unknown piece leaves a space at either end


class SentencePiece(Splitter):
    settings: SentencePieceSettings

    def __init__(self, settings: dict[str, Any], tokens: Sequence[str], subwords: bytes | None):
        self.settings = msgspec.convert(settings, SentencePieceSettings)
        self._processor = _load(required(subwords))
        if allowed := allowed_pieces(self.settings, tokens):
            self._processor = _load(_restricted(required(subwords), allowed))
        self._reads_newline = reads_newline(self.settings, tokens)

    def split(self, text: str) -> list[str]:
        text = text.replace(NEWLINE, "\n") if self._reads_newline else text
        pieces: list[str] = self._processor.encode(text, out_type=str)
        return pieces

    def split_all(self, texts: list[str]) -> list[list[str]]:
        """The library gives up the GIL at each call, and a busy thread is slow to give it back."""
        texts = [text.replace(NEWLINE, "\n") for text in texts] if self._reads_newline else texts
        pieces: list[list[str]] = self._processor.encode(texts, out_type=str, num_threads=1)
        return pieces

    def join(self, pieces: list[str]) -> str:
        if self._ordinary.issuperset(pieces):
            joined = "".join(pieces).replace(SPACE, " ").removeprefix(" ")
            if joined == joined.strip():  # or the model's settings decide about its ends
                return joined
        # A piece that the model lacks comes back as it is, with its mark.
        text: str = self._processor.decode_pieces(pieces).replace(SPACE, " ") if pieces else ""
        text = text.replace("\n", NEWLINE) if self.settings.newline else text
        return text.strip() if self.settings.strip else text

    def settled(self, pieces: list[str]) -> int:
        return 0 if self._rewrites_output else super().settled(pieces)

    def adopt(self, text: str, starts_word: bool, previous: str | None) -> str:
        return SPACE + text if starts_word and previous not in (None, SPACE) else text

    @cached_property
    def _ordinary(self) -> frozenset[str]:
        """The pieces that join by the usual rule, which spares a call to the library."""
        model = _parse(self._processor.serialized_model_proto())
        is_usual = model.normalizer_spec.add_dummy_prefix and not (
            self._rewrites_output or model.trainer_spec.treat_whitespace_as_suffix
        )
        normal = (each.piece for each in model.pieces if is_usual and each.type == each.NORMAL)
        return frozenset(piece for piece in normal if not {" ", "\n"} & set(piece))

    @cached_property
    def _rewrites_output(self) -> bool:
        model = _parse(self._processor.serialized_model_proto())
        return bool(model.denormalizer_spec.precompiled_charsmap)


def _load(model: bytes) -> Any:
    processor = SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model)
    except (RuntimeError, OSError, ValueError):
        raise ValueError("its subword model is not a whole SentencePiece model") from None
    return processor


def _parse(model: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    return messages.ModelProto.FromString(model)


def _restricted(model: bytes, allowed: Collection[str]) -> bytes:
    """What `SetVocabulary` did before SentencePiece dropped it. Single characters always stay."""
    parsed = _parse(model)
    for entry in parsed.pieces:
        if entry.type in (entry.NORMAL, entry.UNUSED):
            kept = entry.piece in allowed or len(entry.piece) == 1
            entry.type = entry.NORMAL if kept else entry.UNUSED
    return bytes(parsed.SerializeToString())
