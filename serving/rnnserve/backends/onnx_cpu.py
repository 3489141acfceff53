"""The `onnxruntime` back end: ONNX Runtime on the CPU, around our attention and top-k kernels.

It runs any operator, and is the check on the native executor. It ignores a shortlist.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from rnnserve.backends.contract import (
    CPU_TOLERANCE,
    FIRST_STEP,
    Arrival,
    Backend,
    Candidates,
    Rows,
)
from rnnserve.backends.graph_split import CONTEXT, QUERY, split_step
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import ENCODER, STEP, Capacity
from rnnserve.bundle.reader import Bundle
from rnnserve.bundle.weights import load_weights, read_graph, read_tensor
from rnnserve.compiled import _kernels


class _Graph:
    def __init__(self, bundle: Bundle, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it would keep a plan for every shape it has seen
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            load_weights(bundle, model).SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
        )
        self._inputs = [port.name for port in model.graph.input]
        self._outputs = [port.name for port in model.graph.output]

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        results = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


class _Graphs:
    def __init__(self, bundle: Bundle) -> None:
        step = split_step(bundle.file(STEP))
        self.encoder = _Graph(bundle, read_graph(bundle, ENCODER))
        self.before, self.after = _Graph(bundle, step.before), _Graph(bundle, step.after)
        self.v = None if step.v is None else read_tensor(bundle, step.v)


class OnnxCpuBackend:
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, graphs: _Graphs, capacity: Capacity) -> None:
        model = bundle.manifest.model
        self.tolerance = CPU_TOLERANCE[bundle.manifest.precision]
        self._graphs = graphs
        self._value_size = model.value_size
        self._pool = _kernels.Pool(capacity.slots, model.key_size, model.value_size, graphs.v)
        # Each slot's first state, then the rows of the last step.
        self._slots = capacity.slots
        self._states = [
            np.zeros((capacity.slots + capacity.rows + 1, size), np.float32)
            for size in model.state_sizes
        ]

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        # One at a time, since ONNX Runtime rounds differently for different batch sizes.
        for slot, source, _ in arrivals:
            encoded = self._graphs.encoder(
                {
                    names.SOURCE: np.array([source], np.int32),
                    names.LENGTHS: np.array([len(source)], np.int32),
                }
            )
            self._pool.write(slot, encoded[names.KEYS][0], encoded[names.VALUES][0])
            for index, states in enumerate(self._states):
                states[slot] = encoded[names.state(index)][0]

    def step(self, rows: Rows) -> Candidates:
        count = len(rows.slots)
        # A lone row goes in twice, because products of one row take a path that rounds differently.
        run = np.arange(count).repeat(2 if count == 1 else 1)
        slots, parents = rows.slots[run], rows.parents[run]
        origins = np.where(parents == FIRST_STEP, slots, self._slots + parents)
        values: dict[str, Any] = {names.state(i): s[origins] for i, s in enumerate(self._states)}
        values[names.TOKENS] = rows.tokens[run]
        values |= self._graphs.before(values)

        longest = max(map(self._pool.length, set(slots.tolist())))
        weights = np.empty((len(run), longest), np.float32)
        values[CONTEXT] = np.empty((len(run), self._value_size), np.float32)
        self._pool.attend(values[QUERY], slots, values[CONTEXT], weights)

        values = self._graphs.after(values)
        for index, states in enumerate(self._states):
            states[self._slots :][: len(run)] = values[names.next_state(index)]
        tokens, log_probabilities, _ = _kernels.select(values[names.LOGITS][:count], rows)
        return Candidates(tokens, log_probabilities, weights[:count] if rows.attention else None)

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._pool.release(slot)


def open_onnx_cpu(bundle: Bundle, capacity: Capacity, workers: int) -> list[Backend]:
    graphs = _Graphs(bundle)
    return [OnnxCpuBackend(bundle, graphs, capacity) for _ in range(workers)]
