"""Gives two graphs a bundle's ports, and hoists what the source alone decides out of the step."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from rnnserve.api.errors import CheckpointError
from rnnserve.backends.graph_split import needed_nodes, reads
from rnnserve.backends.onnx_cpu import Values
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import Model
from rnnserve.bundle.signature import Port, Signature
from rnnserve_export.examples.forcing import log_softmax
from rnnserve_export.given_graphs.adapters import Adapters
from rnnserve_export.given_graphs.ports import (
    LENGTH,
    ROWS,
    GraphMap,
    Input,
    Pair,
    are_probabilities,
    as_logits,
    run,
    session,
    size_of,
    sized,
    template_of,
)
from rnnserve_export.graphs.builder import port as value_port
from rnnserve_export.imported import ReadyGraphs
from rnnserve_models.spec import Array

TOLERANCE = 1e-3  # in log-probability, against the original graphs
_COSTLY = ("MatMul", "Gemm", "Conv", "Einsum")
_CONSTANTS = ("zeros", "ones", "length")
_E, _S = "encoder/", "step/"
_TEST_ROWS = 3


@dataclass(frozen=True)
class Trace:
    """What the original graphs make of a source, and of some tokens after it."""

    source: list[int]
    tokens: list[int]
    log_probabilities: Array  # [tokens, V]

    def agrees_with(self, found: Array) -> bool:
        gaps = np.abs(found - self.log_probabilities)[self.log_probabilities > -20]
        return bool(gaps.max() < TOLERANCE)


def traces(pair: Pair, plan: GraphMap, lengths: Sequence[int], start: int) -> Iterator[Trace]:
    dice = random.Random(0)
    for length in lengths:
        source = dice.choices(range(min(pair.source_size, 2000)), k=pair.fixed_length or length)
        values, tokens, rows = pair.first_inputs(plan, source), [start], []
        for _ in range(8):
            rows.append(log_softmax(as_logits(pair.advance(plan, values, tokens[-1]))))
            tokens.append(int(rows[-1].argmax()))
        yield Trace(source, tokens[:-1], np.array(rows))


def longest_source(pair: Pair, plan: GraphMap) -> int | None:
    limits = [pair.fixed_length] if pair.fixed_length else []
    for name, origin in plan.step_inputs.items():
        given, taken = pair.encoded.get(origin, ()), pair.step_inputs[name].template
        if LENGTH in given and LENGTH not in taken:
            limits.append(size_of(taken) // size_of(given))
    return min(limits, default=None)


def wrap(pair: Pair, plan: GraphMap, start: int) -> ReadyGraphs:
    """The fastest form that agrees with the originals."""
    longest = longest_source(pair, plan)
    lengths = [min(length, longest or length) for length in (2, 9, 13) for _ in range(_TEST_ROWS)]
    expected = list(traces(pair, plan, lengths, start))
    can_batch = all(ROWS in port.template for port in pair.step_inputs.values())
    fault = "its output differs"
    for batches, hoists in ((True, True), (True, False), (False, True), (False, False)):
        if batches and not can_batch:
            continue
        try:
            graphs = _Wrapper(pair, plan, batches, hoists, longest).graphs(expected[0])
            if _agrees(graphs, expected, _TEST_ROWS if batches else 1):
                return graphs
        except CheckpointError as error:
            fault = str(error)
    raise CheckpointError(f"the graphs cannot be given a bundle's ports: {fault}.")


def _agrees(graphs: ReadyGraphs, expected: list[Trace], rows: int) -> bool:
    encode, step = session(graphs.encoder), session(graphs.step)
    for at in range(0, len(expected), rows):
        group = expected[at : at + rows]
        lengths = np.array([len(each.source) for each in group], np.int32)
        encoded = [
            run(
                encode,
                {names.SOURCE: np.array([each.source], np.int32), names.LENGTHS: lengths[:1]},
            )
            for each in group
        ]
        values: Values = {
            name: np.concatenate([each[name] for each in encoded]) for name in encoded[0]
        }
        values |= {names.LENGTHS: lengths, names.SLOTS: np.arange(rows, dtype=np.int32)}
        found = []
        for tokens in zip(*(each.tokens for each in group), strict=True):
            results = run(step, values | {names.TOKENS: np.array(tokens, np.int32)})
            found.append(log_softmax(results[names.LOGITS]))
            states = range(len(graphs.signature.states))
            values |= {names.state(i): results[names.next_state(i)] for i in states}
        if not all(each.agrees_with(np.array(found)[:, row]) for row, each in enumerate(group)):
            return False
    return True


class _Wrapper:
    def __init__(
        self, pair: Pair, plan: GraphMap, batches: bool, hoists: bool, longest: int | None
    ) -> None:
        self._pair, self._plan, self._batches, self._longest = pair, plan, batches, longest
        opset = max(11, *map(_opset, (pair.encoder, pair.step)))
        self._encoder, self._step = (
            _renamed(pair.encoder, _E, opset),
            _renamed(pair.step, _S, opset),
        )
        self._states = {name: pair.step_inputs[name] for name in plan.next_states}
        self._fixed = {
            name: port
            for name, port in pair.step_inputs.items()
            if name not in (pair.token, *self._states)
        }
        self._hoisted = self._source_only() if hoists else {}

    def graphs(self, trace: Trace) -> ReadyGraphs:
        pair, plan = self._pair, self._plan
        output = pair.advance(plan, pair.first_inputs(plan, trace.source), trace.tokens[0])
        weights = self._weights()
        goals = [_S + name for name in (plan.graphs.logits, *plan.next_states.values(), *weights)]
        nodes = needed_nodes(self._step.graph.node, goals, {_S + name for name in self._hoisted})
        read = {name for node in nodes for name in reads(node)}
        fixed = {name: port for name, port in self._fixed.items() if _S + name in read}
        constants = {n: p for n, p in fixed.items() if plan.step_inputs[n] in _CONSTANTS}
        memory = {n: p for n, p in fixed.items() if n not in constants} | self._hoisted
        signature = Signature(
            memory=tuple(_port(f"memory_{i}", port) for i, port in enumerate(memory.values())),
            states=tuple(_port(names.state(i), p) for i, p in enumerate(self._states.values())),
            alone=("encoder",) if self._batches else ("encoder", "step"),
        )
        kept = dict(
            zip(
                (*signature.memory, *signature.states), (memory | self._states).items(), strict=True
            )
        )

        around = Adapters(names.LENGTHS)
        around.from_port(names.TOKENS, pair.step_inputs[pair.token], _S + pair.token)
        for name, port in constants.items():
            around.fill(plan.step_inputs[name], port, _S + name)
        for ours, (name, port) in kept.items():
            rows = around.add("Gather", ours.name, names.SLOTS) if name in memory else ours.name
            around.from_port(rows, port, _S + name)
        around.nodes += nodes
        logits = around.add("Cast", goals[0], to=TensorProto.FLOAT)
        if are_probabilities(output):
            logits = around.add(
                "Log", around.add("Max", logits, around.constant(1e-38, np.float32))
            )
        around.reshaped(logits, [ROWS, len(output)], names.LOGITS)
        outputs = [value_port(names.LOGITS, "rows", len(output))]
        for index, (name, port) in enumerate(self._states.items()):
            following = around.reshaped(_S + plan.next_states[name], port.template)
            around.to_port(following, port.template, names.next_state(index))
            outputs.append(_declared(signature.states[index], names.next_state(index)))
        for name, (heads, width) in weights.items():
            each = around.reshaped(_S + name, [ROWS, heads, width])
            mean = around.add("MatMul", around.constant([[1 / heads] * heads], np.float32), each)
            around.reshaped(mean, [ROWS, width], names.ATTENTION_WEIGHTS)
            outputs.append(value_port(names.ATTENTION_WEIGHTS, "rows", "length"))
        counts = [
            value_port(n, "rows", kind=TensorProto.INT32)
            for n in (names.TOKENS, names.SLOTS, names.LENGTHS)
        ]
        step = self._model(around.nodes, [*counts, *map(_declared, kept)], outputs)

        tensors = (*pair.encoder.graph.initializer, *pair.step.graph.initializer)
        model = Model(
            summary="two ONNX graphs, run by ONNX Runtime",
            score="other" if weights else "none",
            source_vocabulary=pair.source_size,
            target_vocabulary=len(output),
            parameters=sum(int(np.prod(tensor.dims)) for tensor in tensors),
        )
        findings = [
            f"hoisted: {', '.join(self._hoisted) or 'nothing'}",
            "fused: nothing, since the graphs match no model that the native executor runs",
            *["the step is right only for one row at a time, so it is run that way"]
            * (not self._batches),
        ]
        return ReadyGraphs(
            self._wrapped_encoder(kept), step, model, signature, self._longest, tuple(findings)
        )

    def _wrapped_encoder(self, kept: dict[Port, tuple[str, Input]]) -> ModelProto:
        pair, plan, around = self._pair, self._plan, Adapters(names.LENGTHS)
        for name, port in pair.encoder_inputs.items():
            if (origin := plan.encoder_inputs[name]) == "source":
                around.fit(names.SOURCE, port, _E + name)
            else:
                around.fill(origin, port, _E + name)
        around.nodes += self._encoder.graph.node
        for name, port in (self._fixed | self._states).items():
            if (origin := plan.step_inputs[name]) in pair.encoded:
                around.fit(_E + origin, port, _S + name)
            else:
                around.fill(origin, port, _S + name)
        around.nodes += needed_nodes(self._step.graph.node, [_S + n for n in self._hoisted], set())
        for ours, (name, port) in kept.items():
            around.to_port(_S + name, port.template, ours.name)
        inputs = [
            value_port(names.SOURCE, 1, "length", kind=TensorProto.INT32),
            value_port(names.LENGTHS, 1, kind=TensorProto.INT32),
        ]
        return self._model(around.nodes, inputs, list(map(_declared, kept)))

    def _model(
        self,
        nodes: list[NodeProto],
        inputs: list[onnx.ValueInfoProto],
        outputs: list[onnx.ValueInfoProto],
    ) -> ModelProto:
        both = (self._encoder, self._step)
        nodes = needed_nodes(nodes, [port.name for port in outputs], set())
        read = {name for node in nodes for name in reads(node)}
        tensors = [each for model in both for each in model.graph.initializer if each.name in read]
        opsets = {each.domain: each for model in both for each in model.opset_import}
        return helper.make_model(
            helper.make_graph(nodes, "given", inputs, outputs, tensors),
            functions=list(
                {(f.domain, f.name): f for model in both for f in model.functions}.values()
            ),
            opset_imports=list(opsets.values()),
            ir_version=max(7, *(model.ir_version for model in both)),
            producer_name="rnnserve",
        )

    def _seen(self, wanted: list[str]) -> dict[tuple[int, int], Values]:
        """These values of the step, by rows and length."""
        pair, step = self._pair, session(self._pair.step, wanted)
        short, long = (min(each, self._longest or each) for each in pair.lengths)
        seen = {}
        for rows, length in ((1, short), (_TEST_ROWS if self._batches else 1, long)):
            values = pair.first_inputs(self._plan, [1] * length)
            for name, port in pair.step_inputs.items():
                values[name] = np.broadcast_to(
                    values[name], sized(port.template, rows, length)
                ).copy()
            seen[rows, length] = run(step, values)
        return seen

    def _source_only(self) -> dict[str, Input]:
        """The last costly values that no token or state affects, where they can be stored."""
        graph = self._pair.step.graph
        changing, fixed, costly = {self._pair.token, *self._states}, set(self._fixed), set[str]()
        makers: dict[str, NodeProto] = {}
        pending = []
        for node in graph.node:
            read = set(reads(node))
            makers |= dict.fromkeys(node.output, node)
            if read & changing:
                changing.update(node.output)
                pending += sorted(read & costly)
            elif read & fixed:
                fixed.update(node.output)
                if node.op_type in _COSTLY or read & costly:
                    costly.update(node.output)
        seen, hoisted = self._seen(sorted(costly)), {}
        while pending:
            name = pending.pop()
            template = template_of({key: values[name].shape for key, values in seen.items()})
            dtype = next(iter(seen.values()))[name].dtype
            is_stored = template and dtype.kind == "f" and size_of(template) <= 1 << 16
            if template and is_stored and (ROWS in template or not self._batches):
                hoisted[name] = Input(dtype, template)
            else:
                pending += sorted(set(reads(makers[name])) & costly)
        return hoisted

    def _weights(self) -> dict[str, tuple[int, int | str]]:
        """The last softmax over the source, if there is one, with its heads and its width."""
        found = [n.output[0] for n in self._pair.step.graph.node if n.op_type == "Softmax"]
        seen = self._seen(found)
        for name in reversed(found):
            template = template_of({key: values[name].shape for key, values in seen.items()})
            axes = [size for size in template or () if size != 1]
            if name != self._plan.graphs.logits and axes and axes[-1] in (LENGTH, self._longest):
                return {name: (size_of(tuple(axes[:-1])), axes[-1])}
        return {}


def _port(name: str, port: Input) -> Port:
    return Port(name, size_of(port.template), LENGTH in port.template)


def _declared(port: Port, name: str = "") -> onnx.ValueInfoProto:
    rows = "slots" if port.name.startswith("memory") else "rows"
    return value_port(name or port.name, rows, *["length"] * port.per_position, port.size)


def _opset(model: ModelProto) -> int:
    return max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _renamed(model: ModelProto, prefix: str, opset: int) -> ModelProto:
    if _opset(model) != opset:
        try:
            model = onnx.version_converter.convert_version(model, opset)
        except (RuntimeError, onnx.version_converter.ConvertError):
            raise CheckpointError("export both graphs with one opset, 11 or later") from None
    return onnx.compose.add_prefix(model, prefix, rename_functions=False)
