"""What an importer returns. Validation, graphs, quantisation and saving are shared from here."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto

from rnnserve.bundle.manifest import Decoding, Model, Tokenizer
from rnnserve.bundle.signature import Signature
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
    findings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadyGraphs:
    """Graphs that have a bundle's ports already, with their weights inside them."""

    encoder: ModelProto
    step: ModelProto
    model: Model
    signature: Signature
    longest_source: int | None
    findings: tuple[str, ...]


@dataclass(frozen=True)
class ImportedGraphs:
    """A model that no spec describes."""

    toolkit: str
    graphs: ReadyGraphs
    source: Side
    target: Side
    decoding: Decoding
    is_mapped: bool = True


AnyImported = Imported | ImportedGraphs
