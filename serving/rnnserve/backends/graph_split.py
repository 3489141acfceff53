"""Cuts the step graph in two, so that a runtime can run both parts around our attention kernel.

ONNX Runtime would otherwise run the node's function body, which gathers the pool per hypothesis
and stores the broadcast tensor.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from rnnserve.api.errors import BundleError
from rnnserve.bundle import graph_names as names

QUERY, CONTEXT = "query", "context"


@dataclass(frozen=True)
class SplitStep:
    """Both parts keep their weights as external data, relative to the bundle's folder.

    Each takes by name only what it reads: inputs of the whole graph and, for `after`, CONTEXT and
    outputs of `before`. `before` gives QUERY. `after` gives the logits and every next state.
    """

    before: ModelProto
    after: ModelProto
    v: TensorProto | None  # external data too; None for dot attention


def split_step(path: Path) -> SplitStep:
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    found = [node for node in graph.node if node.op_type in names.ATTENTION_NODES]
    if len(found) != 1:
        raise BundleError(f"{path} has {len(found)} attention nodes, not one. Export it again.")
    attention = found[0]
    nodes = [node for node in graph.node if node is not attention]
    outputs = [port.name for port in graph.output if port.name != names.ATTENTION_WEIGHTS]

    query = helper.make_node("Identity", [attention.input[0]], [QUERY])
    context = helper.make_node("Identity", [CONTEXT], [attention.output[0]])
    before = _needed([*nodes, query], [QUERY], set())
    computed = {name for node in before for name in node.output}
    after = _needed([context, *nodes], outputs, computed)
    handed_over = sorted(computed & _read_by(after))

    additive = attention.op_type == names.ADDITIVE_ATTENTION
    weights = {tensor.name: tensor for tensor in graph.initializer}
    return SplitStep(
        _part(model, before, [], [QUERY, *handed_over]),
        _part(model, after, [CONTEXT, *handed_over], outputs),
        weights[attention.input[3]] if additive else None,
    )


def _read_by(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.input}


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str], given: set[str]) -> list[NodeProto]:
    wanted = set(outputs)
    kept: list[NodeProto] = []
    for node in reversed(nodes):
        if wanted.intersection(node.output) - given:
            kept.append(node)
            wanted.update(node.input)
    return kept[::-1]


def _part(
    model: ModelProto, nodes: list[NodeProto], new_inputs: list[str], outputs: list[str]
) -> ModelProto:
    def rows_of_floats(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", None])

    read = _read_by(nodes)
    inputs = [*model.graph.input, *map(rows_of_floats, new_inputs)]
    graph = helper.make_graph(
        nodes,
        model.graph.name,
        [port for port in inputs if port.name in read],
        [rows_of_floats(name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    return helper.make_model(
        graph,
        functions=[f for f in model.functions if f.name not in names.ATTENTION_NODES],
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
