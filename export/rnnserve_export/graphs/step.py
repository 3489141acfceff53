"""The step graph: from each row's last token and state to its logits and next state."""

import numpy as np
from onnx import ModelProto, TensorProto

from rnnserve.bundle import graph_names as names
from rnnserve_export.graphs.builder import Builder, Value, port
from rnnserve_export.graphs.layers import (
    activate,
    advance,
    concatenate,
    dense,
    linear,
    normalise,
    state_count,
    total,
)
from rnnserve_models.spec import Array, Feature, Linear, ModelSpec, Readout


def state_sizes(spec: ModelSpec) -> tuple[int, ...]:
    """Each layer's `h`, and `c` for an LSTM, then any feed, then any position."""
    sizes = [layer.cell.size for layer in spec.decoder for _ in range(state_count(layer.cell))]
    if spec.input_feeding:
        sizes.append(spec.feed_size)
    if spec.target_positions is not None:
        sizes.append(1)
    return tuple(sizes)


def build_step(spec: ModelSpec, graph: Builder) -> ModelProto:
    states = [Value(names.state(index), size) for index, size in enumerate(state_sizes(spec))]
    unread = iter(states)
    previous = [[next(unread) for _ in range(state_count(layer.cell))] for layer in spec.decoder]
    embedding = graph.embed(spec.target_embedding, names.TOKENS)
    next_position: list[Value] = []
    if (table := spec.target_positions) is not None:
        row, advanced = graph.add("TargetPosition", [graph.weight(table), states[-1].name], 2)
        embedding = total(graph, [embedding, Value(row, embedding.size)])
        next_position.append(Value(advanced, 1))

    inputs = [embedding, next(unread)] if spec.input_feeding else [embedding]
    if spec.wiring == "bahdanau":
        context = _attend(spec, graph, previous[-1][0])
        inputs.append(context)
    if spec.decoder_projection is not None:
        inputs = [dense(graph, spec.decoder_projection, *inputs)]
    next_states: list[Value] = []
    below = embedding
    for layer, state in zip(spec.decoder, previous, strict=True):
        state = advance(graph, layer.cell, linear(graph, layer.cell.input, *inputs), state)
        if (second := spec.context_cell) is not None and not next_states:
            context = _attend(spec, graph, state[0])
            state = advance(graph, second, linear(graph, second.input, context), state)
        next_states += state
        passed_on = total(graph, [state[0], below]) if layer.residual else state[0]
        below = normalise(graph, layer.norm, passed_on)
        inputs = [below]
    if spec.wiring == "luong":
        context = _attend(spec, graph, inputs[0])

    features: dict[Feature, Value] = {
        "state": inputs[0],
        "context": context,
        "embedding": embedding,
    }
    readout = _readout(spec, graph, features)
    if spec.input_feeding:
        next_states.append(readout if spec.feed == "readout" else context)
    logits = graph.product(readout, spec.output.weight, spec.output.bias, alone=True)
    graph.output(names.LOGITS, logits.name)
    for index, value in enumerate(next_states + next_position):
        graph.output(names.next_state(index), value.name)

    per_row = (names.TOKENS, names.SLOTS, names.LENGTHS)
    return graph.model(
        "decoder_step",
        [
            *(port(name, "rows", kind=TensorProto.INT32) for name in per_row),
            port(names.KEYS, "pool", "length", spec.key_size),
            port(names.VALUES, "pool", "length", spec.value_size),
            *(port(value.name, "rows", value.size) for value in states),
        ],
        [
            port(names.LOGITS, "rows", logits.size),
            port(names.ATTENTION_WEIGHTS, "rows", "length"),
            *(port(names.next_state(i), "rows", value.size) for i, value in enumerate(states)),
        ],
    )


def masking_weight(v: Array) -> Array:
    """`v`, with a last weight that outweighs all the others."""
    return np.append(v, 2 * np.abs(v).sum() + 20).astype(np.float32)


def _attend(spec: ModelSpec, graph: Builder, state: Value) -> Value:
    query, vector = linear(graph, spec.attention.query, state), spec.attention.v
    if spec.attention.masked_token is not None:
        # The keys' last column takes so much off a masked token's score that its weight is zero.
        constant = np.array([vector is None], np.float32)
        column = linear(graph, Linear(np.zeros((1, state.size), np.float32), constant), state)
        query = concatenate(graph, [query, column])
        if vector is not None:
            vector = masking_weight(vector)
    v = [] if vector is None else [graph.weight(vector)]
    context, weights = graph.add(
        names.ADDITIVE_ATTENTION if v else names.DOT_ATTENTION,
        [query.name, names.KEYS, names.VALUES, *v, names.SLOTS, names.LENGTHS],
        2,
        plugin_namespace=names.DOMAIN,
        plugin_version=names.PLUGIN_VERSION,
    )
    graph.output(names.ATTENTION_WEIGHTS, weights)
    return Value(context, spec.value_size)


def _readout(spec: ModelSpec, graph: Builder, features: dict[Feature, Value]) -> Value:
    if not isinstance(spec.readout, Readout):
        return concatenate(graph, [features[feature] for feature in spec.readout])
    terms = [
        linear(graph, term.linear, *(features[feature] for feature in term.features))
        for term in spec.readout.terms
    ]
    y = activate(graph, spec.readout.activation, total(graph, terms))
    residual = [features[feature] for feature in spec.readout.residual]
    return normalise(graph, spec.readout.norm, total(graph, [y, *residual]))
