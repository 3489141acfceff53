"""`ModelSpec`: the wiring and weights of a recurrent attention model, free of any toolkit.

Weights are float32 NumPy arrays in PyTorch's layout. Whatever can be folded into a weight (an
embedding's scale or activation, a normalised `v`, the order of a concatenation) is folded by the
importer. Parts that are the same object, such as tied embeddings, are stored once.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
CellKind = Literal["gru", "lstm"]
Activation = Literal["none", "tanh", "relu"]
Score = Literal["additive", "dot", "general"]
Wiring = Literal["bahdanau", "luong", "conditional"]
Feature = Literal["state", "context", "embedding"]
# `input` is what the first decoder layer reads, and `cell` is the top layer's `c`.
GateFeature = Literal[Feature, "readout", "input", "cell"]
Averaging = Literal["logits", "exponentials", "log_probabilities", "probabilities"]

GATES: dict[CellKind, int] = {"gru": 3, "lstm": 4}
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, np.float32(0)),
}


@dataclass(frozen=True, eq=False)
class Norm:
    """Layer normalisation: `(x - mean) / sqrt(variance + epsilon) * gain + bias`."""

    gain: Array
    bias: Array
    epsilon: float
    parts: tuple[int, ...] = ()  # the sizes of runs that are each normalised on their own


@dataclass(frozen=True, eq=False)
class Linear:
    """`norm(x @ weight.T + bias)`."""

    weight: Array  # [outputs, inputs]
    bias: Array | None = None
    norm: Norm | None = None

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[0])


@dataclass(frozen=True, eq=False)
class Dense:
    """`activation(linear(x))`."""

    linear: Linear
    activation: Activation = "none"


@dataclass(frozen=True, eq=False)
class Transition:
    """One more advance of a cell's state, with `bias` in place of an input's term."""

    recurrent: Linear
    bias: Array


@dataclass(frozen=True, eq=False)
class Cell:
    """PyTorch's cell. GRU gates are ordered reset, update, new; LSTM's input, forget, cell, output.

    The GRU's reset gate multiplies the recurrent term after its bias and norm.
    """

    kind: CellKind
    input: Linear  # [gates * size, inputs]
    recurrent: Linear  # [gates * size, size]
    transitions: tuple[Transition, ...] = ()

    @property
    def size(self) -> int:
        return self.recurrent.inputs


@dataclass(frozen=True, eq=False)
class EncoderLayer:
    """Its output, and each of its first and final states, is `[forward; backward]`.

    It passes on `norm(output)`, or with `residual`, `norm(output + input)`. With `halves`,
    each direction reads and adds only half of the input: its `own`, or the `other` direction's.
    """

    forward: Cell
    backward: Cell | None = None
    _: KW_ONLY
    first_h: Array | None = None  # learned; zero without it
    first_c: Array | None = None
    residual: bool = False
    norm: Norm | None = None
    halves: Literal["own", "other"] | None = None
    holds_output: bool = False  # at a skipped token its output is its state, and not zero

    @property
    def cells(self) -> tuple[Cell, ...]:
        return (self.forward,) if self.backward is None else (self.forward, self.backward)

    @property
    def size(self) -> int:
        return sum(cell.size for cell in self.cells)


class Summary(NamedTuple):
    """A vector per sentence: an encoder layer's final `h` or `c`, or the mean of its outputs."""

    kind: Literal["h", "c", "mean"]
    layer: int


@dataclass(frozen=True, eq=False)
class Bridge:
    """A first decoder state: `activation(projection([summaries...]))`.

    Without summaries it is `learned`, or zero.
    """

    summaries: tuple[Summary, ...] = ()
    projection: Linear | None = None
    activation: Activation = "none"
    learned: Array | None = None


@dataclass(frozen=True, eq=False)
class DecoderLayer:
    """It passes on `norm(h)`, or with `residual`, `norm(h + input)`. Its state stays `h`.

    The input that the first layer adds is the embedding alone.
    """

    cell: Cell
    first_h: Bridge = field(default_factory=Bridge)
    first_c: Bridge = field(default_factory=Bridge)  # LSTM only
    residual: bool = False
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Attention:
    """With `v`, the score is `v · tanh(query(s) + key(h))`; without, `query(s) · key(h)`.

    The context is the weighted mean of `value(h)`. A missing projection is the identity.
    """

    query: Linear | None = None
    key: Linear | None = None
    v: Array | None = None
    value: Linear | None = None
    masked_token: int | None = None  # padding that the encoder reads, but that gets no weight

    @property
    def score(self) -> Score:
        if self.v is not None:
            return "additive"
        return "dot" if self.query is None and self.key is None else "general"


@dataclass(frozen=True, eq=False)
class Projection:
    """`linear([features...])`, where `state` is what the top decoder layer passes on."""

    features: tuple[Feature, ...]
    linear: Linear | None  # the identity, if missing


@dataclass(frozen=True, eq=False)
class Readout:
    """What the output layer reads: `norm(activation(sum of terms) + sum of residual features)`."""

    terms: tuple[Projection, ...]
    activation: Activation = "tanh"
    residual: tuple[Feature, ...] = ()
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class ContextGate:
    """Makes a new readout, `tanh(t + s)`, of `t = target([input; state])`, `s = source(readout)`.

    `z = sigmoid(gate([input; state; readout]))` scales the term that `kind` names. With `both`, it
    scales `s`, and `1 - z` scales `t`.
    """

    kind: Literal["source", "target", "both"]
    gate: Linear
    source: Linear
    target: Linear


@dataclass(frozen=True, eq=False)
class Copying:
    """With probability `sigmoid(gate([features...]))`, the output is a source token, drawn by the
    attention's weights. It is the model's own attention, or one whose query is the readout.
    """

    features: tuple[GateFeature, ...]
    gate: Linear
    attention: Attention | None = None
    skips_first: bool = False  # the first position is not text, and its weight goes to the rest
    # If set, a token outside the vocabulary also has the probability of generating this one.
    unknown: int | None = None


@dataclass(frozen=True, eq=False)
class Classifier:
    """Sorts sources into classes, by the highest of `output(first(source))`."""

    first: Bridge
    output: Linear


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """One decoder step, by wiring, where `e` is the last token's embedding:

    - bahdanau: attend with the top layer's previous `h`, then run the layers on `[e; context]`.
    - luong: run the layers on `e`, or with `input_feeding` on `[e; feed]`, then attend with what
      the top layer passes on. `feed` is the previous step's readout or context, and zero at first.
    - conditional: run the first layer on `e`, attend with its `h`, advance that layer's state
      again with `context_cell` on the context, then run the other layers.

    `readout` is either a layer, or the features that `output` reads directly, concatenated.
    `target_embedding` may have more rows than `output`, for a start token that is never output.
    """

    source_embedding: Array  # [source vocabulary, size]
    encoder: tuple[EncoderLayer, ...]
    target_embedding: Array  # [at least the target vocabulary, size]
    decoder: tuple[DecoderLayer, ...]
    attention: Attention
    wiring: Wiring
    readout: Readout | tuple[Feature, ...]
    output: Linear  # [target vocabulary, readout size]
    input_feeding: bool = False
    context_cell: Cell | None = None
    # Row t is added to the embedding at position t, and the last row at any later one.
    source_positions: Array | None = None
    target_positions: Array | None = None  # the start token is at 0
    feed: Literal["readout", "context"] = "readout"
    encoder_projection: Dense | None = None  # of the top layer's outputs, before keys and values
    skipped_token: int | None = None  # padding where the encoder stands still, yet is attended
    decoder_projection: Dense | None = None  # of the first layer's input
    # A table for each feature of a source token. Its row is added to the token's, or put after it.
    feature_embeddings: tuple[Array, ...] = ()
    sums_features: bool = False
    source_projection: Dense | None = None  # of those rows, before any position is added
    context_gate: ContextGate | None = None
    copying: Copying | None = None
    verdict: Classifier | None = None  # a class other than 0 needs no decoding

    @property
    def attentions(self) -> tuple[Attention, ...]:
        second = self.copying.attention if self.copying else None
        return (self.attention,) if second is None else (self.attention, second)

    @property
    def memory_size(self) -> int:
        """Of `h`, which keys and values are made from."""
        projection = self.encoder_projection
        return self.encoder[-1].size if projection is None else projection.linear.outputs

    @property
    def value_size(self) -> int:
        return self.memory_size if self.attention.value is None else self.attention.value.outputs

    @property
    def key_size(self) -> int:
        """The graphs mask a token through one more column of the keys."""
        size = self.memory_size if self.attention.key is None else self.attention.key.outputs
        return size + (self.attention.masked_token is not None)

    @property
    def feed_size(self) -> int:
        return self.output.inputs if self.feed == "readout" else self.value_size

    @property
    def input_size(self) -> int:
        """Of the first decoder layer's input, before any projection."""
        size = int(self.target_embedding.shape[1]) + self.feed_size * self.input_feeding
        return size + self.value_size * (self.wiring == "bahdanau")

    def feature_size(self, feature: GateFeature) -> int:
        return {
            "readout": self.output.inputs,
            "input": self.decoder[0].cell.input.inputs,
            "cell": self.decoder[-1].cell.size,
            "state": self.decoder[-1].cell.size,
            "context": self.value_size,
            "embedding": int(self.target_embedding.shape[1]),
        }[feature]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Models with the same vocabularies. The weighted sum of their `averaging` gives the scores.

    Sums of `logits` and of their `exponentials` are normalised again, and the others are not.
    """

    members: tuple[ModelSpec, ...]
    weights: tuple[float, ...] = (1.0,)
    averaging: Averaging = "logits"


def named_arrays(spec: ModelSpec | Ensemble) -> dict[str, Array]:
    """Each distinct array under its first path, such as `encoder.0.forward.input.weight`."""
    first: dict[int, tuple[str, Array]] = {}
    for name, array in _walk("", spec):
        first.setdefault(id(array), (name, array))
    return dict(first.values())


def spec_arrays(spec: ModelSpec | Ensemble) -> list[Array]:
    return list(named_arrays(spec).values())


def _walk(path: str, part: object) -> Iterator[tuple[str, Array]]:
    if isinstance(part, np.ndarray):
        yield path.removeprefix("."), part
    elif dataclasses.is_dataclass(part):
        for each in dataclasses.fields(part):
            yield from _walk(f"{path}.{each.name}", getattr(part, each.name))
    elif isinstance(part, tuple):
        for index, item in enumerate(part):
            yield from _walk(f"{path}.{index}", item)
