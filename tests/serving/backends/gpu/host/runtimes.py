"""TensorRT's and ONNX Runtime's device calls, on the host driver's streams and memory.

An "engine" is the graph that TensorRT would be given. ONNX Runtime's CPU provider computes it,
except for the attention node, which goes to whichever plugin the real registry has for it.
"""

import ctypes
import importlib.util
import json
import math
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from rnnserve.bundle import graph_names as names

_CpuSession = onnxruntime.InferenceSession
_CUDA = "CUDAExecutionProvider"


def real_tensorrt():
    """Where the full package is missing, the lean one stands in for it, for the whole process."""
    if importlib.util.find_spec("tensorrt") is None:
        sys.modules["tensorrt"] = pytest.importorskip("tensorrt_lean")
    return importlib.import_module("tensorrt")


def describe(trt, shape, kind):
    description = trt.PluginTensorDesc()
    description.dims = trt.Dims(shape)
    kinds = {"float32": trt.float32, "float16": trt.float16, "int32": trt.int32}
    description.type = kinds[np.dtype(kind).name]
    return description


def create_plugin(trt, node, phase):
    """Looks the creator up by the node's attributes, as TensorRT's parser does."""
    attributes = {attribute.name: attribute.s.decode() for attribute in node.attribute}
    creator = trt.get_plugin_registry().get_creator(
        node.op_type, attributes["plugin_version"], attributes["plugin_namespace"]
    )
    assert creator is not None, f"{node.op_type} is not registered"
    return creator.create_plugin(node.name, trt.PluginFieldCollection([]), phase)


def install_tensorrt(monkeypatch, host):
    trt = real_tensorrt()
    from rnnserve_export.tensorrt.compiler import Compiler

    def load(plan):
        ranges, _, model = bytes(plan).partition(b"\n")
        return _Engine(trt, host, json.loads(ranges), onnx.load_from_string(model))

    def compile_to_graph(self, model, ranges):
        self.timings += b"+"
        return json.dumps(ranges).encode() + b"\n" + model.SerializeToString()

    runtime = SimpleNamespace(deserialize_cuda_engine=load)
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    monkeypatch.setattr(trt, "Builder", lambda logger: None, raising=False)
    monkeypatch.setattr(Compiler, "_compile", compile_to_graph)


def install_onnxruntime(monkeypatch, host):
    def session(model, options=None, providers=None, **keywords):
        if not providers or providers[0][0] != _CUDA:
            return _CpuSession(model, options, providers, **keywords)
        stream = int(providers[0][1]["user_compute_stream"])
        return _CudaSession(host, stream, _CpuSession(model, options, **keywords))

    available = [_CUDA, *onnxruntime.get_available_providers()]
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("preloading"))


class _CudaSession:
    def __init__(self, host, stream, session):
        self._host, self._stream, self._session = host, stream, session
        self.get_inputs, self.get_outputs = session.get_inputs, session.get_outputs

    def get_providers(self):
        return [_CUDA, "CPUExecutionProvider"]

    def io_binding(self):
        real = self._session.io_binding()

        def on_host(bind):
            def bind_on_host(name, device, ordinal, kind, shape, address):
                assert device == "cuda"
                self._host.check_span(address, math.prod(shape) * np.dtype(kind).itemsize)
                bind(name, "cpu", ordinal, kind, shape, address)

            return bind_on_host

        return SimpleNamespace(
            real=real, bind_input=on_host(real.bind_input), bind_output=on_host(real.bind_output)
        )

    def run_with_iobinding(self, binding, options):
        self._host.enqueue(
            self._stream, lambda: self._session.run_with_iobinding(binding.real, options)
        )


def _session(model, nodes, new_inputs, outputs):
    graph = onnx.helper.make_graph(
        nodes,
        "part",
        [*model.graph.input, *new_inputs],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        model.graph.initializer,
    )
    part = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # The CPU provider's optimiser crashes on the casts around a GRU in an fp16 graph.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _CpuSession(part.SerializeToString(), options)


def _kind(port):
    return onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)


class _Engine:
    device_memory_size_v2 = 512

    def __init__(self, trt, host, ranges, model):
        self.trt, self.host, self.ranges = trt, host, ranges
        self.inputs = {port.name: port for port in model.graph.input}
        self.outputs = {port.name: port for port in model.graph.output}
        self.num_io_tensors = len(self.inputs) + len(self.outputs)
        nodes, results = list(model.graph.node), []
        self.node = next((node for node in nodes if node.op_type in names.ATTENTION_NODES), None)
        if self.node:
            self.plugin = create_plugin(trt, self.node, trt.TensorRTPhase.RUNTIME)
            self.before = _session(model, nodes[: nodes.index(self.node)], [], self.node.input)
            nodes.remove(self.node)
            stored = self.inputs[names.KEYS].type.tensor_type.elem_type
            results = [
                onnx.helper.make_tensor_value_info(name, kind, None)
                for name, kind in zip(self.node.output, (stored, 1), strict=True)
            ]
        self.rest = _session(model, nodes, results, self.outputs)

    def get_tensor_name(self, index):
        return [*self.inputs, *self.outputs][index]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name in self.inputs else self.trt.TensorIOMode.OUTPUT

    def create_execution_context(self, strategy):
        assert strategy == self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self.engine = engine
        self._plugin = engine.plugin.attach_to_context(None) if engine.node else None
        self._shapes, self._addresses, self._ready_for, self._has_memory = {}, {}, None, False

    def set_optimization_profile_async(self, profile, stream):
        self._ranges = self.engine.ranges[profile]
        return True

    def set_device_memory(self, address, size):
        self.engine.host.check_span(address, size)
        self._has_memory = size >= self.engine.device_memory_size_v2

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        for size, axis in zip(shape, self._axes(self.engine.inputs[name]), strict=True):
            least, _, most = self._ranges.get(axis, [axis] * 3)
            if not least <= size <= most:
                return False
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def execute_async_v3(self, stream):
        engine, host = self.engine, self.engine.host
        changed, self._ready_for = self._ready_for != self._shapes, dict(self._shapes)
        assert self._has_memory and not (changed and host.capturing(stream))
        sizes = {
            axis: size
            for name, port in engine.inputs.items()
            for axis, size in zip(self._axes(port), self._shapes[name], strict=True)
        }
        feed = {name: self._view(port, sizes) for name, port in engine.inputs.items()}
        outputs = [self._view(port, sizes) for port in engine.outputs.values()]
        attended = self._attend(feed, sizes, stream, changed) if self._plugin else {}

        def run():
            for output, result in zip(outputs, engine.rest.run(None, feed | attended), strict=True):
                assert output.shape == result.shape
                np.copyto(output, result, "no")

        host.enqueue(stream, run)
        return True

    def _attend(self, feed, sizes, stream, changed):
        engine, (rows, length) = self.engine, (sizes["rows"], sizes["length"])
        keys, values = feed[names.KEYS], feed[names.VALUES]
        made = {engine.node.input[0]: np.empty((rows, keys.shape[2]), keys.dtype)}
        if engine.node.op_type == names.ADDITIVE_ATTENTION:
            made[engine.node.input[3]] = np.empty(keys.shape[2], keys.dtype)
        inputs = [(feed | made)[name] for name in engine.node.input]
        outputs = [np.empty((rows, values.shape[2]), keys.dtype), np.empty((rows, length), "f")]

        def run_before():
            for array, result in zip(made.values(), engine.before.run([*made], feed), strict=True):
                np.copyto(array, result, "no")

        engine.host.enqueue(stream, run_before)
        sides = (inputs, outputs)
        described = [[describe(engine.trt, a.shape, a.dtype) for a in side] for side in sides]
        if changed:
            self._plugin.on_shape_change(*described)
        addresses = [[array.ctypes.data for array in side] for side in sides]
        self._plugin.enqueue(*described, *addresses, 0, stream)
        return dict(zip(engine.node.output, outputs, strict=True))

    def _view(self, port, sizes):
        shape = [sizes.get(axis, axis) for axis in self._axes(port)]
        address, size = self._addresses[port.name], math.prod(shape) * _kind(port).itemsize
        self.engine.host.check_span(address, size)
        memory = (ctypes.c_uint8 * size).from_address(address)
        return np.frombuffer(memory, _kind(port)).reshape(shape)

    @staticmethod
    def _axes(port):
        return [axis.dim_param or axis.dim_value for axis in port.type.tensor_type.shape.dim]
