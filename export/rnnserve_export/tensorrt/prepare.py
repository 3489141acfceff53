"""Rewrites a bundle's graph into the form that TensorRT is given.

TensorRT takes a network's precision from its tensors' types, so fp16 is a rewrite too.
"""

from collections.abc import Iterator

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from rnnserve.api.errors import EngineError
from rnnserve.backends.gpu.shapes import GpuPrecision
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.reader import Bundle
from rnnserve.bundle.weights import load_weights, read_graph


def prepare(bundle: Bundle, name: str, precision: GpuPrecision, plugin: bool) -> ModelProto:
    """Standard operators only, apart from the attention node if `plugin`. Weights are loaded."""
    model = read_graph(bundle, name)
    if plugin:
        # With no body to fall back on, the parser has to take the plugin or fail.
        kept = [f for f in model.functions if f.name not in names.ATTENTION_NODES]
        model.ClearField("functions")
        model.functions.extend(kept)
    model = load_weights(bundle, onnx.inliner.inline_local_functions(model))
    if precision == "fp16":
        _to_half(model.graph)
    return model


def _to_half(top: GraphProto) -> None:
    for graph in list(_graphs(top)):
        graph.ClearField("value_info")
        for port in (*graph.input, *graph.output):
            kind = port.type.tensor_type
            if kind.elem_type == TensorProto.FLOAT and port.name != names.ATTENTION_WEIGHTS:
                kind.elem_type = TensorProto.FLOAT16
        for tensor in graph.initializer:
            _halve(tensor)
    # Innermost first, because replacing a graph's nodes copies the graphs inside them.
    for graph in reversed(list(_graphs(top))):
        nodes = [new for node in graph.node for new in _half_nodes(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _halve(tensor: TensorProto) -> None:
    if tensor.data_type != TensorProto.FLOAT:
        return
    array = numpy_helper.to_array(tensor)
    largest = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    if largest > float(np.finfo(np.float16).max):
        raise EngineError(
            f"a weight of {largest:.3g} does not fit in fp16. Build with --precision fp32."
        )
    tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), tensor.name))


def _half_nodes(node: NodeProto) -> list[NodeProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            _halve(attribute.t)
    if node.op_type == "Identity" and node.output[0] == names.ATTENTION_WEIGHTS:
        # Attention weights are fp32 in every precision, from the plugin and from its body alike.
        return [_cast(node.input[0], names.ATTENTION_WEIGHTS, TensorProto.FLOAT)]
    if node.op_type in ("LayerNormalization", "ReduceSum"):
        return _in_single(node, 3 if node.op_type == "LayerNormalization" else 1)
    return [node]


def _in_single(node: NodeProto, float_inputs: int) -> list[NodeProto]:
    """Keeps a long sum, which would overflow or round away in fp16, in fp32."""
    output = node.output[0]
    casts = []
    for index, name in enumerate(node.input[:float_inputs]):
        node.input[index] = f"{output}_input_{index}"
        casts.append(_cast(name, node.input[index], TensorProto.FLOAT))
    node.output[0] = f"{output}_single"
    return [*casts, node, _cast(node.output[0], output, TensorProto.FLOAT16)]


def _cast(source: str, target: str, kind: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], f"Cast/{target}", to=kind)
