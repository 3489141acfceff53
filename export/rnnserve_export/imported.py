"""What an importer returns. Validation, graphs, quantisation and saving are shared from here."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnnserve.bundle.manifest import Decoding, Tokenizer
from rnnserve_models.spec import ModelSpec


@dataclass(frozen=True)
class Side:
    """Saved as `<side>.vocabulary.json` and, with a subword model, `<side>.subwords`."""

    tokens: Sequence[str]  # by id, exactly as the toolkit holds them
    tokenizer: Tokenizer
    subwords: bytes | None = None  # a SentencePiece model or BPE codes


@dataclass(frozen=True)
class Imported:
    toolkit: str  # with its version, where the checkpoint tells
    spec: ModelSpec
    source: Side
    target: Side
    decoding: Decoding
    is_mapped: bool = False  # only the owner's own output can show that a map is right
