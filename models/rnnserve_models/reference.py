"""What a `ModelSpec` computes, in plain PyTorch. Every faster path is checked against this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rnnserve_models.spec import (
    Activation,
    Array,
    Attention,
    Bridge,
    Cell,
    Dense,
    EncoderLayer,
    Ensemble,
    GateFeature,
    Linear,
    ModelSpec,
    Norm,
    Readout,
    spec_arrays,
)

CellState = tuple[Tensor, Tensor]  # h and c, each [B, size]; a GRU leaves c alone

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "tanh": torch.tanh,
    "relu": torch.relu,
}


@dataclass(frozen=True)
class Memory:
    keys: Tensor  # [B, M, A]
    values: Tensor  # [B, M, D]
    padding: Tensor  # [B, M], true past a sentence's end and at a masked token
    copy_keys: Tensor | None = None  # of a second attention
    verdict: Tensor | None = None  # [B, classes]


@dataclass(frozen=True)
class State:
    layers: tuple[CellState, ...]
    feed: Tensor | None  # [B, feed size], with input feeding
    position: int = 0


@dataclass(frozen=True)
class Step:
    readout: Tensor  # [B, readout size]
    weights: Tensor  # [B, M]
    state: State
    copy_gate: Tensor | None = None  # [B, 1], before the sigmoid


class Reference(torch.nn.Module):
    """Its float32 parameters share memory with the spec, so training it trains the spec."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__()
        self.spec = spec
        self.dropout = torch.nn.Dropout(dropout)
        self._index = {id(array): i for i, array in enumerate(spec_arrays(spec))}
        self.weights = torch.nn.ParameterList(
            torch.from_numpy(array if array.flags.writeable else array.copy())
            for array in spec_arrays(spec)
        )
        self.eval()

    def encode(
        self, source: Tensor, lengths: Tensor, features: Sequence[Tensor] = ()
    ) -> tuple[Memory, State]:
        """`source` and each of `features` are [B, M] ids, padded with any valid id."""
        spec = self.spec
        padding = torch.arange(source.shape[1]) >= lengths[:, None]
        tables = map(self._weight, (spec.source_embedding, *spec.feature_embeddings))
        rows = [
            functional.embedding(*each) for each in zip((source, *features), tables, strict=True)
        ]
        x = torch.stack(rows).sum(0) if spec.sums_features else torch.cat(rows, -1)  # [B, M, E]
        x = self._dense(spec.source_projection, x)
        x = self._positioned(x, spec.source_positions, torch.arange(source.shape[1]))
        skipped = (
            padding if spec.skipped_token is None else padding | (source == spec.skipped_token)
        )
        summaries: dict[tuple[str, int], Tensor] = {}
        for index, layer in enumerate(spec.encoder):
            x = self.dropout(x)
            x = x.roll(x.shape[-1] // 2, -1) if layer.halves == "other" else x
            runs = [self._run(layer, back, x, skipped) for back in range(len(layer.cells))]
            y = torch.cat([outputs for outputs, _ in runs], -1)
            y = y if layer.holds_output else y.masked_fill(skipped[..., None], 0)
            x = self._norm(layer.norm, x + y if layer.residual else y)
            x = x.masked_fill(padding[..., None], 0)
            summaries["h", index] = torch.cat([h for _, (h, _) in runs], -1)
            summaries["c", index] = torch.cat([c for _, (_, c) in runs], -1)
            summaries["mean", index] = x.sum(1) / lengths[:, None]

        def first(bridge: Bridge, size: int) -> Tensor:
            if not bridge.summaries:
                return self._learned(bridge.learned, len(x), size)
            joined = torch.cat([summaries[summary] for summary in bridge.summaries], -1)
            return _ACTIVATIONS[bridge.activation](self._linear(bridge.projection, joined))

        layers = tuple(
            (first(layer.first_h, layer.cell.size), first(layer.first_c, layer.cell.size))
            for layer in spec.decoder
        )
        feed = x.new_zeros(len(x), spec.feed_size) if spec.input_feeding else None
        x, attention = self._dense(spec.encoder_projection, x), spec.attention
        if attention.masked_token is not None:
            padding = padding | (source == attention.masked_token)
        keys, *more = (self._linear(each.key, x) for each in spec.attentions)
        verdict = None
        if spec.verdict is not None:
            verdict = self._linear(spec.verdict.output, first(spec.verdict.first, 0))
        values, copy_keys = self._linear(attention.value, x), next(iter(more), None)
        return Memory(keys, values, padding, copy_keys, verdict), State(layers, feed)

    def embed(self, tokens: Tensor) -> Tensor:
        table = self._weight(self.spec.target_embedding)
        embedded: Tensor = self.dropout(functional.embedding(tokens, table))
        return embedded

    def step(self, embedding: Tensor, state: State, memory: Memory) -> Step:
        """One decoder step on the last token's embedding, [B, E]."""
        spec = self.spec
        embedding = self._positioned(embedding, spec.target_positions, torch.tensor(state.position))
        x = embedding if state.feed is None else torch.cat([embedding, state.feed], -1)
        if spec.wiring == "bahdanau":
            context, weights = self._attend(state.layers[-1][0], memory)
            x = torch.cat([x, context], -1)
        x, below = self._dense(spec.decoder_projection, x), embedding
        first_input = x
        layers: list[CellState] = []
        for layer, previous in zip(spec.decoder, state.layers, strict=True):
            new = self._cell(layer.cell, self._linear(layer.cell.input, x), previous)
            if spec.context_cell is not None and not layers:
                context, weights = self._attend(new[0], memory)
                gates = self._linear(spec.context_cell.input, context)
                new = self._cell(spec.context_cell, gates, new)
            layers.append(new)
            x = below = self._norm(layer.norm, new[0] + below if layer.residual else new[0])
        if spec.wiring == "luong":
            context, weights = self._attend(x, memory)
        features: dict[GateFeature, Tensor] = {
            "state": x,
            "context": context,
            "embedding": embedding,
        }
        features |= {"input": first_input, "cell": layers[-1][1]}
        features["readout"] = readout = self._gated(self._readout(features), features)
        copy_gate = None
        if (copying := spec.copying) is not None:
            joined = torch.cat([features[name] for name in copying.features], -1)
            copy_gate = self._linear(copying.gate, joined)
            if copying.attention is not None and memory.copy_keys is not None:
                weights = self._weights(
                    copying.attention, readout, memory.copy_keys, memory.padding
                )
        feed = {"readout": readout, "context": context}[spec.feed] if spec.input_feeding else None
        return Step(readout, weights, State(tuple(layers), feed, state.position + 1), copy_gate)

    def logits(self, readout: Tensor) -> Tensor:
        return self._linear(self.spec.output, self.dropout(readout))

    def forward(self, source: Tensor, lengths: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Teacher forcing on `inputs`, [B, N]: readouts [B, N, ·] and weights [B, N, M]."""
        memory, state = self.encode(source, lengths)
        steps: list[Step] = []
        for embedding in self.embed(inputs).unbind(1):
            steps.append(self.step(embedding, state, memory))
            state = steps[-1].state
        return (
            torch.stack([step.readout for step in steps], 1),
            torch.stack([step.weights for step in steps], 1),
        )

    @torch.no_grad()
    def force(
        self,
        source: Sequence[int],
        inputs: Sequence[int],
        features: Sequence[Sequence[int]] = (),
        copy_tokens: Sequence[int] = (),
        normalised: bool = True,
    ) -> tuple[Array, Array]:
        """One sentence's log-probabilities [N, V] and weights [N, M] after each of `inputs`.

        A model that copies has M more columns, and `copy_tokens` has each position's column.
        """
        rows = [torch.tensor([ids]) for ids in (source, *features)]
        memory, state = self.encode(rows[0], torch.tensor([len(source)]), rows[1:])
        tables, weights = [], []
        for embedding in self.embed(torch.tensor([inputs])).unbind(1):
            step = self.step(embedding, state, memory)
            table, state = self.logits(step.readout[0]), step.state
            table = table.log_softmax(-1) if normalised else table
            tables.append(self._with_copies(table, step, copy_tokens))
            weights.append(step.weights[0])
        return torch.stack(tables).numpy(), torch.stack(weights).numpy()

    def _with_copies(self, table: Tensor, step: Step, copy_tokens: Sequence[int]) -> Tensor:
        copying, gate = self.spec.copying, step.copy_gate
        if copying is None or gate is None:
            return table
        odds = functional.pad(table.double().exp(), (0, len(copy_tokens)))
        if copying.unknown is not None:
            odds[[token for token in copy_tokens if token >= len(table)]] = odds[
                copying.unknown
            ].item()
        first = int(copying.skips_first)
        weights = step.weights[0, first:].double()
        copied = weights / weights.sum() * gate[0].sigmoid()
        odds = (odds * (-gate[0]).sigmoid()).index_add(0, torch.tensor(copy_tokens[first:]), copied)
        return odds.log().float()

    def _weight(self, array: Array) -> Tensor:
        weight: Tensor = self.weights[self._index[id(array)]]
        return weight

    def _positioned(self, x: Tensor, table: Array | None, positions: Tensor) -> Tensor:
        if table is None:
            return x
        return x + self._weight(table)[positions.clamp(max=len(table) - 1)]

    def _linear(self, linear: Linear | None, x: Tensor) -> Tensor:
        if linear is None:
            return x
        bias = None if linear.bias is None else self._weight(linear.bias)
        return self._norm(linear.norm, functional.linear(x, self._weight(linear.weight), bias))

    def _dense(self, dense: Dense | None, x: Tensor) -> Tensor:
        return x if dense is None else _ACTIVATIONS[dense.activation](self._linear(dense.linear, x))

    def _learned(self, state: Array | None, rows: int, size: int) -> Tensor:
        if state is None:
            return self._weight(self.spec.source_embedding).new_zeros(rows, size)
        return self._weight(state).expand(rows, size)

    def _norm(self, norm: Norm | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        parts = x.split(list(norm.parts or x.shape[-1:]), -1)  # type: ignore[no-untyped-call]
        plain = [functional.layer_norm(part, part.shape[-1:], eps=norm.epsilon) for part in parts]
        return torch.cat(plain, -1) * self._weight(norm.gain) + self._weight(norm.bias)

    def _cell(self, cell: Cell, from_input: Tensor, state: CellState) -> CellState:
        state = self._advance(cell, from_input, cell.recurrent, state)
        for transition in cell.transitions:
            state = self._advance(cell, self._weight(transition.bias), transition.recurrent, state)
        return state

    def _advance(
        self, cell: Cell, from_input: Tensor, recurrent: Linear, state: CellState
    ) -> CellState:
        h, c = state
        from_state = self._linear(recurrent, h)
        if cell.kind == "lstm":
            i, f, g, o = (from_input + from_state).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * c.tanh(), c
        xr, xz, xn = from_input.chunk(3, -1)
        hr, hz, hn = from_state.chunk(3, -1)
        new = torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        return torch.lerp(new, h, torch.sigmoid(xz + hz)), c

    def _run(
        self, layer: EncoderLayer, back: int, x: Tensor, padding: Tensor
    ) -> tuple[Tensor, CellState]:
        cell = layer.cells[back]
        inputs = self._linear(cell.input, x.chunk(2, -1)[back] if layer.halves else x).unbind(1)
        h, c = (
            self._learned(first, len(x), layer.size).chunk(len(layer.cells), -1)[back]
            for first in (layer.first_h, layer.first_c)
        )
        outputs: dict[int, Tensor] = {}
        for t in sorted(range(len(inputs)), reverse=bool(back)):
            skip = padding[:, t, None]
            new_h, new_c = self._cell(cell, inputs[t], (h, c))
            h, c = torch.where(skip, h, new_h), torch.where(skip, c, new_c)
            outputs[t] = h
        return torch.stack([outputs[t] for t in range(len(inputs))], 1), (h, c)

    def _attend(self, state: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        weights = self._weights(self.spec.attention, state, memory.keys, memory.padding)
        return (weights[..., None] * memory.values).sum(1), weights

    def _weights(
        self, attention: Attention, state: Tensor, keys: Tensor, padding: Tensor
    ) -> Tensor:
        query = self._linear(attention.query, state)[:, None]  # [B, 1, A]
        if attention.v is None:
            scores = (query * keys).sum(-1)
        else:
            scores = torch.tanh(query + keys) @ self._weight(attention.v)
        return scores.masked_fill(padding, -torch.inf).softmax(-1)  # [B, M]

    def _gated(self, readout: Tensor, features: dict[GateFeature, Tensor]) -> Tensor:
        if (gate := self.spec.context_gate) is None:
            return readout
        own = torch.cat([features["input"], features["state"]], -1)
        z = self._linear(gate.gate, torch.cat([own, readout], -1)).sigmoid()
        s, t = self._linear(gate.source, readout), self._linear(gate.target, own)
        mixed = {"source": t + z * s, "target": z * t + s, "both": (1 - z) * t + z * s}
        return mixed[gate.kind].tanh()

    def _readout(self, features: dict[GateFeature, Tensor]) -> Tensor:
        def joined(names: tuple[GateFeature, ...]) -> Tensor:
            return torch.cat([features[name] for name in names], -1)

        readout = self.spec.readout
        if not isinstance(readout, Readout):
            return joined(readout)
        first, *rest = (self._linear(term.linear, joined(term.features)) for term in readout.terms)
        y = _ACTIVATIONS[readout.activation](sum(rest, first))
        return self._norm(readout.norm, sum((features[name] for name in readout.residual), y))


def force_ensemble(
    ensemble: Ensemble,
    source: Sequence[int],
    inputs: Sequence[int],
    features: Sequence[Sequence[int]] = (),
    copy_tokens: Sequence[int] = (),
) -> tuple[Array, Array]:
    """As `Reference.force`, with the mean of the members' weights."""
    averaging = ensemble.averaging if len(ensemble.members) > 1 else "log_probabilities"
    normalised = averaging in ("log_probabilities", "probabilities")
    runs = [
        Reference(spec).force(source, inputs, features, copy_tokens, normalised)
        for spec in ensemble.members
    ]
    tables, weights = (torch.stack(list(map(torch.from_numpy, p))) for p in zip(*runs, strict=True))
    shares = torch.tensor(ensemble.weights)[:, None, None]
    if averaging in ("probabilities", "exponentials"):
        table = (tables + shares.log()).logsumexp(0)
    else:
        table = (tables * shares).sum(0)
    return (table if normalised else table.log_softmax(-1)).numpy(), weights.mean(0).numpy()
