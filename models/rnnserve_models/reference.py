"""What a `ModelSpec` computes, in plain PyTorch. Every faster path is checked against this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rnnserve_models.spec import (
    Activation,
    Array,
    Bridge,
    Cell,
    Dense,
    EncoderLayer,
    Feature,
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

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Memory, State]:
        """`source` is [B, M] token ids, padded with any valid id."""
        spec = self.spec
        padding = torch.arange(source.shape[1]) >= lengths[:, None]
        x = functional.embedding(source, self._weight(spec.source_embedding))  # [B, M, E]
        x = self._positioned(x, spec.source_positions, torch.arange(source.shape[1]))
        skipped = (
            padding if spec.skipped_token is None else padding | (source == spec.skipped_token)
        )
        summaries: dict[tuple[str, int], Tensor] = {}
        for index, layer in enumerate(spec.encoder):
            x = self.dropout(x)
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
        memory = Memory(self._linear(attention.key, x), self._linear(attention.value, x), padding)
        return memory, State(layers, feed)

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
        readout = self._readout({"state": x, "context": context, "embedding": embedding})
        feed = {"readout": readout, "context": context}[spec.feed] if spec.input_feeding else None
        return Step(readout, weights, State(tuple(layers), feed, state.position + 1))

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
    def force(self, source: Sequence[int], inputs: Sequence[int]) -> tuple[Array, Array]:
        """One sentence's log-probabilities [N, V] and weights [N, M] after each of `inputs`."""
        readouts, weights = self(
            torch.tensor([source]), torch.tensor([len(source)]), torch.tensor([inputs])
        )
        return self.logits(readouts[0]).log_softmax(-1).numpy(), weights[0].numpy()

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
        gain, shift = self._weight(norm.gain), self._weight(norm.bias)
        return functional.layer_norm(x, gain.shape, gain, shift, norm.epsilon)

    def _cell(self, cell: Cell, from_input: Tensor, state: CellState) -> CellState:
        h, c = state
        from_state = self._linear(cell.recurrent, h)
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
        inputs = self._linear(cell.input, x).unbind(1)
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
        attention = self.spec.attention
        query = self._linear(attention.query, state)[:, None]  # [B, 1, A]
        if attention.v is None:
            scores = (query * memory.keys).sum(-1)
        else:
            scores = torch.tanh(query + memory.keys) @ self._weight(attention.v)
        weights = scores.masked_fill(memory.padding, -torch.inf).softmax(-1)  # [B, M]
        return (weights[..., None] * memory.values).sum(1), weights

    def _readout(self, features: dict[Feature, Tensor]) -> Tensor:
        def joined(names: tuple[Feature, ...]) -> Tensor:
            return torch.cat([features[name] for name in names], -1)

        readout = self.spec.readout
        if not isinstance(readout, Readout):
            return joined(readout)
        first, *rest = (self._linear(term.linear, joined(term.features)) for term in readout.terms)
        y = _ACTIVATIONS[readout.activation](sum(rest, first))
        return self._norm(readout.norm, sum((features[name] for name in readout.residual), y))
