"""Turns an ONNX graph of the closed set of operators that export writes into instructions.

A value that depends only on a step's states is `shared`: it is computed once for all hypotheses
with the same parent. The encoder's rows are packed and never padded, so its masks fall away.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto

from rnnserve.backends.contract import Floats
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.signature import Signature
from rnnserve.compiled import _kernels

Instruction = _kernels.Instruction
Matrix = _kernels.Matrix
Op = _kernels.Op
Program = _kernels.Program
Table = _kernels.Table

_ELEMENTWISE = {
    "Add": Op.ADD,
    "Sub": Op.SUBTRACT,
    "Mul": Op.MULTIPLY,
    "Tanh": Op.TANH,
    "Relu": Op.RELU,
    "Sigmoid": Op.SIGMOID,
    "Logistic": Op.SIGMOID,
}
_TERMS = {
    "LogSoftmaxTerm": _kernels.Averaging.LOG_PROBABILITIES,
    "SoftmaxTerm": _kernels.Averaging.PROBABILITIES,
    "ExpTerm": _kernels.Averaging.EXPONENTIALS,
}
_FIRST_COPIED = {"CopyTerm": 0, "CopyTermAfterFirst": 1}
_LINEAR = ("Linear", "Int8Linear")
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
        self, graph: GraphProto, read: Callable[[TensorProto], NDArray[Any]], signature: Signature
    ) -> None:
        self._graph, self._read, self._signature = graph, read, signature
        self._ids = {names.SOURCE: 0, names.TOKENS: 0}
        self._ids |= {port.name: 1 + index for index, port in enumerate(signature.inputs)}
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._widths: list[int] = []
        self._instructions: list[Instruction] = []
        self._views: dict[str, View] = {}
        self._embeddings: dict[
            str, tuple[Floats, int]
        ] = {}  # not looked up until something needs them
        self._sums: dict[str, list[str]] = {}  # which the cell that reads them adds up itself
        self._pools: dict[str, int] = {}  # by the name of an attention node's weights
        self.vs: dict[int, Floats | None] = {}  # by pool

    def encoder(self) -> Program:
        self._lower(self._graph.node)
        signature = self._signature
        outputs = [port.name for port in (*signature.memory, *signature.states)]
        views = [self._view(name) for name in outputs + [names.VERDICT] * signature.verdicts]
        return Program(self._widths, self._instructions, [], views)

    def step(self, unknown: int) -> tuple[Program, _kernels.Head, Matrix]:
        """The program up to the output layers, what comes after it, and the first such layer."""
        inputs = [self._allocate(port.size, shared=True) for port in self._signature.states]
        self._views |= {names.state(index): view for index, view in enumerate(inputs)}
        makers = {node.output[0]: node for node in self._graph.node}
        in_head: set[str] = set()

        def under(name: str, *wrappers: str) -> list[str]:
            """What a value is made of, by such nodes."""
            if name not in makers or makers[name].op_type not in wrappers:
                return [name]
            in_head.add(name)
            return [leaf for each in makers[name].input for leaf in under(each, *wrappers)]

        def part(name: str, kinds: Iterable[str]) -> NodeProto:
            if makers[name].op_type not in kinds:
                raise UnknownOperatorError(f"{makers[name].op_type} in the output layer")
            in_head.add(name)
            return makers[name]

        scores = under(names.LOGITS, "Identity", "FiniteLog", "Sum")
        terms = [part(name, _TERMS) for name in scores if makers[name].op_type not in _LINEAR]
        layers = [part(name, _LINEAR) for name in [term.input[0] for term in terms] or scores]
        copied = under(names.COPIES, "Identity", "Sum") if self._signature.head == "copy" else []
        copies = [part(name, _FIRST_COPIED) for name in copied]
        shown = under(names.ATTENTION_WEIGHTS, "Identity", "Mean")
        self._lower(node for node in self._graph.node if node.output[0] not in in_head)

        def rows(name: str) -> View:
            return self._per_hypothesis(self._view(name))

        matrices = list(map(self._matrix, layers))
        head = _kernels.Head(
            averaging=_TERMS[terms[0].op_type] if terms else _kernels.Averaging.NONE,
            layers=matrices,
            readouts=[rows(layer.input[0]) for layer in layers],
            shares=[rows(term.input[1]) for term in terms],
            pointers=[
                (self._pools[each.input[0]], rows(each.input[1]), _FIRST_COPIED[each.op_type])
                for each in copies
            ],
            shown=[self._pools[name] for name in shown],
            unknown=unknown,
            copy_unknown=self._signature.copy_unknown,
        )
        outputs = [rows(names.next_state(index)) for index in range(len(inputs))]
        return Program(self._widths, self._instructions, inputs, outputs), head, matrices[0]

    def _lower(self, nodes: Iterable[NodeProto]) -> None:
        nodes = list(nodes)
        readers = Counter(name for node in nodes for name in node.input)
        gated = {node.input[0] for node in nodes if node.op_type in _GATES}
        for node in nodes:
            if node.op_type == "Add" and node.output[0] in gated and readers[node.output[0]] == 1:
                self._sums[node.output[0]] = list(node.input)
                continue
            self._views.update(zip(node.output, self._results(node), strict=False))

    def _results(self, node: NodeProto) -> Sequence[View]:
        operator, inputs = node.op_type, node.input
        match operator:
            case "Linear" | "Int8Linear":
                return [self._linear(inputs[0], self._matrix(node))]
            case _ if operator in _ELEMENTWISE:
                views = [self._view(name) for name in inputs]
                return self._emit(_ELEMENTWISE[operator], views, [views[0].width])
            case "GruGates" | "LstmGates":
                first, *more = self._sums.get(inputs[0], inputs[:1])
                views = [self._view(name) for name in (first, *inputs[1:], *more)]
                return self._emit(_GATES[operator], views, [views[2].width] * len(node.output))
            case "LayerNormalization":
                x = self._view(inputs[0])
                both = np.stack([self._weight(inputs[1]), self._weight(inputs[2])])
                epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
                return self._emit(Op.LAYER_NORM, [x], [x.width], constants=both, epsilon=epsilon)
            case names.ADDITIVE_ATTENTION | names.DOT_ATTENTION:
                memory = self._signature.memory
                pool = self._pools[node.output[1]] = [p.name for p in memory[::2]].index(inputs[1])
                is_additive = operator == names.ADDITIVE_ATTENTION
                self.vs[pool] = self._weight(inputs[3]) if is_additive else None
                query, size = self._view(inputs[0]), memory[2 * pool + 1].size
                return self._emit(Op.ATTENTION, [query], [size], index=pool)
            case "Gather" | "Int8Embedding" if inputs[-1] in self._ids:
                table = self._weight(inputs[0])
                scaled = table if operator == "Gather" else table * self._weight(inputs[1])[:, None]
                self._embeddings[node.output[0]] = scaled, self._ids[inputs[-1]]
                return []
            case "SourcePositions" | "TargetPosition":
                # The session counts positions itself, so the step's counter is only passed on.
                looked_up = self._look_up(Op.POSITION, self._weight(inputs[0]))
                return [looked_up, *(self._view(inputs[1]) for _ in node.output[1:])]
            case "Concat":
                return [self._concatenate([self._view(name) for name in inputs])]
            case "Split":
                x, sizes = self._view(inputs[0]), self._weight(inputs[1]).tolist()
                return [
                    x._replace(column=x.column + sum(sizes[:index]), width=size)
                    for index, size in enumerate(sizes)
                ]
            case "ZeroState" | "ConstantRow":
                row = self._weight(inputs[-1])
                return self._emit(Op.FILL, [], [row.shape[1]], shared=True, constants=row)
            case "MaskedMean":
                x = self._view(inputs[0])
                return self._emit(Op.MEAN, [x], [x.width], shared=True)
            case "Scan":
                return self._scan(node)
            case "Identity":
                return [self._view(inputs[0])]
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
            self._views[name] = self._look_up(Op.LOOK_UP, *self._embeddings[name])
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

    def _look_up(self, op: Op, rows: Floats, ids: int = 0, layer: Matrix | None = None) -> View:
        table = Table(rows, layer)
        return self._emit(op, [], [table.width], shared=False, table=table, index=ids)[0]

    def _linear(self, x: str, matrix: Matrix) -> View:
        if x in self._embeddings:
            return self._look_up(Op.LOOK_UP, *self._embeddings[x], matrix)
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
