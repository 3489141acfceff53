"""Cuts the step graph at its attention nodes, so that a runtime can run it around our kernel.

ONNX Runtime would otherwise run a node's function body, which gathers the pool per hypothesis
and stores the broadcast tensor.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from rnnserve.api.errors import BundleError
from rnnserve.bundle import graph_names as names

QUERY, CONTEXT = "query", "context"


@dataclass(frozen=True)
class AttentionNode:
    """The names of the values that it reads and gives."""

    query: str
    keys: str
    values: str
    v: TensorProto | None  # None for dot attention
    context: str
    weights: str


@dataclass(frozen=True)
class Stages:
    """Attention node `i` runs between parts `i` and `i + 1`. Weights stay external data.

    A part takes by name only what it reads: inputs of the whole graph, and outputs of earlier
    parts and nodes. It may have nothing to do, and then has no outputs.
    """

    parts: list[ModelProto]
    attentions: list[AttentionNode]


@dataclass(frozen=True)
class SplitStep:
    """A step with one attention node, which reads QUERY and gives CONTEXT and the weights."""

    before: ModelProto
    after: ModelProto
    v: TensorProto | None


def cut_step(model: ModelProto) -> Stages:
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    attentions = [
        AttentionNode(
            *(node.input[0], node.input[1], node.input[2]),
            tensors[node.input[3]] if node.op_type == names.ADDITIVE_ATTENTION else None,
            *(node.output[0], node.output[1]),
        )
        for node in graph.node
        if _attends(node)
    ]
    nodes = [node for node in graph.node if not _attends(node)]
    goals = [*([node.query] for node in attentions), [port.name for port in graph.output]]
    groups: list[list[NodeProto]] = []
    for goal in goals:
        groups.append(needed_nodes(nodes, goal, _written_by(n for group in groups for n in group)))

    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {port.name: port.type.tensor_type for port in (*inferred.value_info, *inferred.output)}
    parts = []
    for index, group in enumerate(groups):
        wanted = _read_by(node for later in groups[index + 1 :] for node in later).union(*goals)
        parts.append(_part(model, group, sorted(wanted & _written_by(group)), types))
    return Stages(parts, attentions)


def split_step(path: Path) -> SplitStep:
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    found = [index for index, node in enumerate(graph.node) if _attends(node)]
    if len(found) != 1:
        raise BundleError(f"{path} has {len(found)} attention nodes, not one. Export it again.")
    attention = graph.node[found[0]]
    query = helper.make_node("Identity", [attention.input[0]], [QUERY])
    context = helper.make_node("Identity", [CONTEXT], [attention.output[0]])
    attention.input[0], attention.output[0] = QUERY, CONTEXT
    graph.node.insert(found[0] + 1, context)
    graph.node.insert(found[0], query)
    graph.output.remove(next(p for p in graph.output if p.name == names.ATTENTION_WEIGHTS))
    stages = cut_step(model)
    return SplitStep(stages.parts[0], stages.parts[1], stages.attentions[0].v)


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs take from outside."""
    yield from filter(None, node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = _written_by(body.node) | {port.name for port in body.input}
        own |= {tensor.name for tensor in body.initializer}
        yield from (_read_by(body.node) | {port.name for port in body.output}) - own


def needed_nodes(
    nodes: Sequence[NodeProto], outputs: Iterable[str], given: set[str]
) -> list[NodeProto]:
    wanted = set(outputs)
    kept: list[NodeProto] = []
    for node in reversed(nodes):
        if wanted.intersection(node.output) - given:
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def _attends(node: NodeProto) -> bool:
    return node.domain == names.DOMAIN and node.op_type in names.ATTENTION_NODES


def _read_by(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in reads(node)}


def _written_by(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output if name}


def _part(
    model: ModelProto,
    nodes: list[NodeProto],
    outputs: list[str],
    types: dict[str, onnx.TypeProto.Tensor],
) -> ModelProto:
    def between(name: str) -> onnx.ValueInfoProto:
        known = types.get(name, onnx.TypeProto.Tensor())
        rank = len(known.shape.dim) if known.HasField("shape") else None
        shape = None if rank is None else [None] * rank
        return helper.make_tensor_value_info(name, known.elem_type or TensorProto.FLOAT, shape)

    read = _read_by(nodes) - _written_by(nodes)
    inputs = [port for port in model.graph.input if port.name in read]
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in read]
    handed_over = sorted(read - {port.name for port in inputs} - {each.name for each in tensors})
    graph = helper.make_graph(
        nodes,
        model.graph.name,
        [*inputs, *map(between, handed_over)],
        [between(name) for name in outputs],
        tensors,
    )
    return helper.make_model(
        graph,
        functions=[f for f in model.functions if f.name not in names.ATTENTION_NODES],
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
