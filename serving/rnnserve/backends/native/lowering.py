"""Turns an ONNX graph of the closed set of operators that export writes into instructions.

A value that depends only on a step's states is `shared`: it is computed once for all hypotheses
with the same parent. The encoder's rows are packed and never padded, so its masks fall away.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto

from rnnserve.backends.contract import Floats
from rnnserve.bundle import graph_names as names
from rnnserve.compiled import _kernels

Instruction = _kernels.Instruction
Matrix = _kernels.Matrix
Op = _kernels.Op
Program = _kernels.Program
Table = _kernels.Table

_ELEMENTWISE = {"Add": Op.ADD, "Tanh": Op.TANH, "Relu": Op.RELU}
_GATES = {"GruGates": Op.GRU, "LstmGates": Op.LSTM}


class UnknownOperatorError(Exception):
    """The graph needs ONNX Runtime."""


class View(NamedTuple):
    buffer: int
    column: int
    width: int
    shared: bool


class Lowering:
    def __init__(
        self, graph: GraphProto, read: Callable[[TensorProto], NDArray[Any]], value_size: int
    ) -> None:
        self._graph, self._read, self._value_size = graph, read, value_size
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._widths: list[int] = []
        self._instructions: list[Instruction] = []
        self._views: dict[str, View] = {}
        self._embeddings: dict[str, Floats] = {}  # not looked up until something needs them
        self.v: Floats | None = None

    def encoder(self, states: int) -> Program:
        self._lower(self._graph.node)
        outputs = [names.KEYS, names.VALUES, *map(names.state, range(states))]
        views = [self._view(name) for name in outputs]
        return Program(self._widths, self._instructions, [], views)

    def step(self, state_sizes: Sequence[int]) -> tuple[Program, Matrix]:
        """The program up to the output layer, and that layer."""
        inputs = [self._allocate(size, shared=True) for size in state_sizes]
        self._views |= {names.state(index): view for index, view in enumerate(inputs)}
        producers = {node.output[0]: node for node in self._graph.node}
        rename = producers[names.LOGITS]
        last = producers[rename.input[0]]
        if rename.op_type != "Identity" or last.op_type not in ("Linear", "Int8Linear"):
            raise UnknownOperatorError(f"{last.op_type} as the output layer")
        self._lower(node for node in self._graph.node if node not in (rename, last))
        outputs = [last.input[0], *map(names.next_state, range(len(inputs)))]
        views = [self._per_hypothesis(self._view(name)) for name in outputs]
        return Program(self._widths, self._instructions, inputs, views), self._matrix(last)

    def _lower(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            self._views.update(zip(node.output, self._results(node), strict=False))

    def _results(self, node: NodeProto) -> Sequence[View]:
        operator, inputs = node.op_type, node.input
        match operator:
            case "Linear" | "Int8Linear":
                return [self._linear(inputs[0], self._matrix(node))]
            case "Add" | "Tanh" | "Relu":
                views = [self._view(name) for name in inputs]
                return self._emit(_ELEMENTWISE[operator], views, [views[0].width])
            case "GruGates" | "LstmGates":
                views = [self._view(name) for name in inputs]
                return self._emit(_GATES[operator], views, [views[2].width] * len(node.output))
            case "LayerNormalization":
                x = self._view(inputs[0])
                both = np.stack([self._weight(inputs[1]), self._weight(inputs[2])])
                epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
                return self._emit(
                    Op.LAYER_NORM, [x], [x.width], gain_and_bias=both, epsilon=epsilon
                )
            case names.ADDITIVE_ATTENTION | names.DOT_ATTENTION:
                self.v = self._weight(inputs[3]) if operator == names.ADDITIVE_ATTENTION else None
                return self._emit(Op.ATTENTION, [self._view(inputs[0])], [self._value_size])
            case "Gather" | "Int8Embedding" if inputs[-1] in (names.SOURCE, names.TOKENS):
                table = self._weight(inputs[0])
                scaled = table if operator == "Gather" else table * self._weight(inputs[1])[:, None]
                self._embeddings[node.output[0]] = scaled
                return []
            case "SourcePositions" | "TargetPosition":
                # The session counts positions itself, so the step's counter is only passed on.
                looked_up = self._look_up(Op.POSITION, Table(self._weight(inputs[0]), None))
                return [looked_up, *(self._view(inputs[1]) for _ in node.output[1:])]
            case "Concat":
                return [self._concatenate([self._view(name) for name in inputs])]
            case "Split":
                x, sizes = self._view(inputs[0]), self._weight(inputs[1]).tolist()
                return [
                    x._replace(column=x.column + sum(sizes[:index]), width=size)
                    for index, size in enumerate(sizes)
                ]
            case "ZeroState":
                return self._emit(Op.ZERO, [], [self._tensors[inputs[1]].dims[1]], shared=True)
            case "MaskedMean":
                x = self._view(inputs[0])
                return self._emit(Op.MEAN, [x], [x.width], shared=True)
            case "Scan":
                return self._scan(node)
            case "Identity":
                return [] if node.output[0] == names.ATTENTION_WEIGHTS else [self._view(inputs[0])]
            case "Where" if inputs[0] not in self._views:
                return [self._view(inputs[1])]
            case "ValidPositions":
                return []
        raise UnknownOperatorError(operator)

    def _weight(self, name: str) -> NDArray[Any]:
        return self._read(self._tensors[name])

    def _matrix(self, node: NodeProto) -> Matrix:
        return Matrix(*map(self._weight, node.input[1:]))

    def _view(self, name: str) -> View:
        if name not in self._views:
            self._views[name] = self._look_up(Op.LOOK_UP, Table(self._embeddings[name], None))
        return self._views[name]

    def _allocate(self, width: int, *, shared: bool) -> View:
        self._widths.append(width)
        return View(len(self._widths) - 1, 0, width, shared)

    def _emit(
        self,
        op: Op,
        inputs: list[View],
        widths: list[int],
        shared: bool | None = None,
        **extra: Any,
    ) -> list[View]:
        if shared is None:
            shared = all(view.shared for view in inputs)
        outputs = [self._allocate(width, shared=shared) for width in widths]
        self._instructions.append(Instruction(op, outputs, inputs, **extra))
        return outputs

    def _look_up(self, op: Op, table: Table) -> View:
        return self._emit(op, [], [table.width], shared=False, table=table)[0]

    def _linear(self, x: str, matrix: Matrix) -> View:
        if x in self._embeddings:
            return self._look_up(Op.LOOK_UP, Table(self._embeddings[x], matrix))
        return self._emit(Op.LINEAR, [self._view(x)], [matrix.outputs], matrix=matrix)[0]

    def _per_hypothesis(self, view: View) -> View:
        return self._emit(Op.COPY, [view], [view.width], shared=False)[0] if view.shared else view

    def _concatenate(self, parts: list[View]) -> View:
        shared = all(part.shared for part in parts)
        whole = self._allocate(sum(part.width for part in parts), shared=shared)
        column = 0
        for part in parts:
            target = whole._replace(column=column, width=part.width)
            self._instructions.append(Instruction(Op.COPY, [target], [part]))
            column += part.width
        return whole

    def _scan(self, node: NodeProto) -> list[View]:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        body = attributes["body"].g
        *states, sequence = map(self._view, node.input[:-1])  # the last input is the mask
        position = self._allocate(sequence.width, shared=True)
        self._views.update(
            zip((port.name for port in body.input), [*states, position], strict=False)
        )
        outer, self._instructions = self._instructions, []
        self._lower(body.node)
        inner, self._instructions = self._instructions, outer
        next_states = [self._view(port.name) for port in body.output[: len(states)]]
        backward = bool(attributes["scan_input_directions"].ints[0])
        inputs = [sequence, position, *states, *next_states]
        outputs = self._emit(
            Op.SCAN, inputs, [states[0].width], False, backward=backward, body=inner
        )
        return [*states, *outputs]
