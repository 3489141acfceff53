"""The models that `rnnserve train` makes: sizes, wiring, fresh weights and the schedule."""

from dataclasses import dataclass

import numpy as np

from rnnserve_models.spec import (
    GATES,
    Array,
    Attention,
    Bridge,
    Cell,
    CellKind,
    DecoderLayer,
    EncoderLayer,
    Feature,
    Linear,
    ModelSpec,
    Norm,
    Projection,
    Readout,
    Score,
    Summary,
    Wiring,
)


@dataclass(frozen=True)
class Architecture:
    source_vocabulary: int = 4000
    target_vocabulary: int = 4000
    cell: CellKind = "gru"
    score: Score = "additive"
    wiring: Wiring = "bahdanau"
    input_feeding: bool = False
    bidirectional: bool = True
    layer_norm: bool = False
    encoder_layers: int = 1
    decoder_layers: int = 1
    embedding_size: int = 192
    encoder_size: int = 192  # per direction
    decoder_size: int = 320
    attention_size: int = 128


def initialise(architecture: Architecture, seed: int = 0) -> ModelSpec:
    """A spec with random weights, whose output layer is tied to its target embedding."""
    a, draw = architecture, _Weights(architecture, seed)
    values = a.encoder_size * (2 if a.bidirectional else 1)
    encoder = tuple(
        EncoderLayer(
            draw.cell(inputs, a.encoder_size),
            draw.cell(inputs, a.encoder_size) if a.bidirectional else None,
        )
        for inputs in [a.embedding_size] + [values] * (a.encoder_layers - 1)
    )

    def bridge() -> Bridge:
        top = Summary("h", a.encoder_layers - 1)
        return Bridge((top,), draw.linear(values, a.decoder_size), "tanh")

    first_inputs = a.embedding_size * (2 if a.input_feeding else 1)
    first_inputs += values if a.wiring == "bahdanau" else 0
    decoder = tuple(
        DecoderLayer(
            draw.cell(inputs, a.decoder_size), bridge(), bridge() if a.cell == "lstm" else Bridge()
        )
        for inputs in [first_inputs] + [a.decoder_size] * (a.decoder_layers - 1)
    )
    features: tuple[Feature, ...] = ("state", "context")
    readout_inputs = a.decoder_size + values
    if a.wiring != "luong":
        features, readout_inputs = (*features, "embedding"), readout_inputs + a.embedding_size
    target_embedding = draw.embedding(a.target_vocabulary)
    return ModelSpec(
        source_embedding=draw.embedding(a.source_vocabulary),
        encoder=encoder,
        target_embedding=target_embedding,
        decoder=decoder,
        attention=draw.attention(values),
        wiring=a.wiring,
        readout=Readout((Projection(features, draw.linear(readout_inputs, a.embedding_size)),)),
        output=Linear(target_embedding, draw.uniform(0.01, a.target_vocabulary)),
        input_feeding=a.input_feeding,
        context_cell=draw.cell(values, a.decoder_size) if a.wiring == "conditional" else None,
    )


class _Weights:
    def __init__(self, architecture: Architecture, seed: int) -> None:
        self._architecture = architecture
        self._random = np.random.default_rng(seed)

    def uniform(self, bound: float, *shape: int) -> Array:
        return (self._random.random(shape, np.float32) * 2 - 1) * np.float32(bound)

    def embedding(self, rows: int) -> Array:
        return self.uniform(0.25, rows, self._architecture.embedding_size)

    def linear(self, inputs: int, outputs: int) -> Linear:
        norm = None
        if self._architecture.layer_norm:
            norm = Norm(1 + self.uniform(0.1, outputs), self.uniform(0.1, outputs), 1e-5)
        weight = self.uniform((3 / inputs) ** 0.5, outputs, inputs)
        return Linear(weight, self.uniform(inputs**-0.5, outputs), norm)

    def cell(self, inputs: int, size: int) -> Cell:
        kind = self._architecture.cell
        gates = GATES[kind] * size
        return Cell(kind, self.linear(inputs, gates), self.linear(size, gates))

    def attention(self, values: int) -> Attention:
        a = self._architecture
        if a.score == "dot":
            return Attention()
        if a.score == "general":
            return Attention(key=Linear(self.uniform(values**-0.5, a.decoder_size, values)))
        return Attention(
            self.linear(a.decoder_size, a.attention_size),
            self.linear(values, a.attention_size),
            self.uniform((3 / a.attention_size) ** 0.5, a.attention_size),
        )


@dataclass(frozen=True)
class Schedule:
    epochs: int = 4
    batch_tokens: int = 1200
    learning_rate: float = 0.003
    dropout: float = 0.1
    validate_every: int = 500
    seed: int = 1
