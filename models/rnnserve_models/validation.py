"""Checks that a spec's parts fit together, so that later stages can trust it."""

import numpy as np

from rnnserve_models.spec import (
    GATES,
    Array,
    Attention,
    Bridge,
    Cell,
    DecoderLayer,
    EncoderLayer,
    Linear,
    ModelSpec,
    Norm,
    Readout,
    named_arrays,
)


class SpecError(ValueError):
    """The message names the part that does not fit."""


def validate_spec(spec: ModelSpec) -> None:
    _check_arrays(spec)
    check_shapes(spec)


def check_shapes(spec: ModelSpec) -> None:
    """The part of validation that reads no weight."""
    _require(bool(spec.encoder and spec.decoder), "the encoder and the decoder each need a layer")
    _require(
        (spec.wiring == "conditional") == (spec.context_cell is not None),
        "conditional wiring, and no other, has a context cell",
    )
    _require(spec.wiring == "luong" or not spec.input_feeding, "input feeding needs Luong wiring")
    for size, positions in (
        (_source_size(spec), spec.source_positions),
        (spec.target_embedding.shape[1], spec.target_positions),
    ):
        if positions is not None:
            _same("the size of a position encoding", positions.shape[1], size)
    _check_encoder(spec)
    _check_readout(spec)
    _check_decoder(spec)
    query = spec.decoder[0 if spec.wiring == "conditional" else -1].cell.size
    _check_attention(spec, spec.attention, query)
    _check_gates(spec)
    if spec.verdict is not None:
        _check_bridge("the classifier", spec, spec.verdict.first, spec.verdict.output.inputs)
        _project("the classifier", spec.verdict.output, spec.verdict.output.inputs)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise SpecError(message)


def _same(what: str, found: object, expected: object) -> None:
    _require(found == expected, f"{what} is {found}, but the parts around it need {expected}")


def _check_arrays(spec: ModelSpec) -> None:
    for name, array in named_arrays(spec).items():
        axes = (
            2 if name.endswith(("weight", "embedding", "positions")) or "embeddings" in name else 1
        )
        _require(array.dtype == np.float32, f"{name} is {array.dtype}, not float32")
        _require(array.ndim == axes and array.size > 0, f"{name} cannot have shape {array.shape}")
        _require(bool(np.isfinite(array).all()), f"{name} holds NaN or infinite values")


def _project(name: str, linear: Linear | None, inputs: int) -> int:
    """The size that comes out, when `inputs` go in."""
    if linear is None:
        return inputs
    _same(f"the input size of {name}", linear.inputs, inputs)
    _check_vectors(f"a bias or gain of {name}", linear.outputs, linear.bias)
    _check_norm(name, linear.norm, linear.outputs)
    return linear.outputs


def _check_vectors(what: str, size: int, *vectors: Array | None) -> None:
    for vector in vectors:
        if vector is not None:
            _same(f"the size of {what}", len(vector), size)


def _check_norm(name: str, norm: Norm | None, size: int) -> None:
    if norm is not None:
        _check_vectors(f"a bias or gain of {name}", size, norm.gain, norm.bias)
        _same(f"the size of the parts of {name}", sum(norm.parts) or size, size)


def _check_passed_on(name: str, layer: EncoderLayer | DecoderLayer, below: int, size: int) -> None:
    _check_norm(name, layer.norm, size)
    if layer.residual:
        _same(f"the size of the residual input of {name}", below, size)


def _check_cell(name: str, cell: Cell, inputs: int) -> None:
    gates = GATES[cell.kind] * cell.size
    _same(f"the gate size of {name}", _project(name, cell.input, inputs), gates)
    for recurrent in (cell.recurrent, *(each.recurrent for each in cell.transitions)):
        _same(f"the recurrent gate size of {name}", _project(name, recurrent, cell.size), gates)
    _check_vectors(f"a transition of {name}", gates, *(each.bias for each in cell.transitions))


def _source_size(spec: ModelSpec) -> int:
    """Of what the first encoder layer reads."""
    sizes = [int(table.shape[1]) for table in (spec.source_embedding, *spec.feature_embeddings)]
    for size in sizes if spec.sums_features else ():
        _same("the size of a feature's embedding", size, sizes[0])
    merged, projection = sizes[0] if spec.sums_features else sum(sizes), spec.source_projection
    return _project("the features' projection", projection.linear if projection else None, merged)


def _check_encoder(spec: ModelSpec) -> None:
    inputs = _source_size(spec)
    for index, layer in enumerate(spec.encoder):
        for cell in layer.cells:
            _check_cell(f"encoder layer {index}", cell, inputs // 2 if layer.halves else inputs)
            _same(f"the backward cell of encoder layer {index}", cell.kind, layer.forward.kind)
            _same(f"the backward size of encoder layer {index}", cell.size, layer.forward.size)
        name = f"encoder layer {index}"
        _check_vectors(f"{name}'s first state", layer.size, layer.first_h, layer.first_c)
        _check_passed_on(name, layer, inputs, layer.size)
        inputs = layer.size
    if spec.encoder_projection is not None:
        _project("the encoder's projection", spec.encoder_projection.linear, inputs)


def _check_bridge(name: str, spec: ModelSpec, bridge: Bridge, size: int) -> None:
    if not bridge.summaries:
        _check_vectors(name, size, bridge.learned)
        return
    for kind, layer in bridge.summaries:
        _require(0 <= layer < len(spec.encoder), f"{name} reads a missing encoder layer {layer}")
        is_lstm = spec.encoder[layer].forward.kind == "lstm"
        _require(kind != "c" or is_lstm, f"{name} reads the cell state of a GRU")
    inputs = sum(spec.encoder[summary.layer].size for summary in bridge.summaries)
    _same(f"the size of {name}", _project(name, bridge.projection, inputs), size)


def _check_decoder(spec: ModelSpec) -> None:
    inputs, below = spec.input_size, spec.feature_size("embedding")
    if spec.decoder_projection is not None:
        inputs = _project("the decoder's projection", spec.decoder_projection.linear, inputs)
    for index, layer in enumerate(spec.decoder):
        _check_cell(f"decoder layer {index}", layer.cell, inputs)
        for bridge in (layer.first_h, layer.first_c):
            _check_bridge(f"decoder layer {index}'s first state", spec, bridge, layer.cell.size)
        _check_passed_on(f"decoder layer {index}", layer, below, layer.cell.size)
        inputs = below = layer.cell.size
    if (cell := spec.context_cell) is not None:
        first = spec.decoder[0].cell
        _check_cell("the context cell", cell, spec.value_size)
        _same("the context cell", (cell.kind, cell.size), (first.kind, first.size))


def _check_gates(spec: ModelSpec) -> None:
    readout = spec.output.inputs
    if (gate := spec.context_gate) is not None:
        target = spec.feature_size("input") + spec.feature_size("state")
        for linear, inputs in (
            (gate.gate, target + readout),
            (gate.source, readout),
            (gate.target, target),
        ):
            _same("the context gate's size", _project("the context gate", linear, inputs), readout)
    if (copying := spec.copying) is not None:
        inputs = sum(map(spec.feature_size, copying.features))
        _same("the copy gate's size", _project("the copy gate", copying.gate, inputs), 1)
        _same("the target embedding's length", len(spec.target_embedding), spec.output.outputs)
        is_lstm = spec.decoder[-1].cell.kind == "lstm"
        _require(
            is_lstm or "cell" not in copying.features, "the copy gate reads a GRU's cell state"
        )
        if copying.attention is not None:
            _check_attention(spec, copying.attention, readout)


def _check_attention(spec: ModelSpec, attention: Attention, state: int) -> None:
    keys = _project("the attention's key projection", attention.key, spec.memory_size)
    _project("the attention's value projection", attention.value, spec.memory_size)
    masked = attention.masked_token or 0
    _require(0 <= masked < len(spec.source_embedding), f"there is no source token {masked} to mask")
    queries = _project("the attention's query projection", attention.query, state)
    _same(f"the size of the {attention.score} attention's query", queries, keys)
    if attention.v is not None:
        _same("the size of the attention's v", len(attention.v), keys)


def _check_readout(spec: ModelSpec) -> None:
    if isinstance(spec.readout, Readout):
        _require(bool(spec.readout.terms), "the readout needs a term")
        size, *others = (
            _project("the readout", term.linear, sum(map(spec.feature_size, term.features)))
            for term in spec.readout.terms
        )
        for other in (*others, *map(spec.feature_size, spec.readout.residual)):
            _same("the size of a readout term", other, size)
        _check_norm("the readout", spec.readout.norm, size)
    else:
        size = sum(map(spec.feature_size, spec.readout))
    outputs = _project("the output layer", spec.output, size)
    _require(spec.output.norm is None, "the output layer cannot be normalised")
    rows = len(spec.target_embedding)
    _require(rows >= outputs, f"the target embedding has {rows} rows for {outputs} outputs")
