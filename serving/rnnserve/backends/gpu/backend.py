"""The back end that `cuda` and `tensorrt` share. They differ only in what runs the graphs.

The pool, the state and the logits stay on the device. A step sends each row's few integers,
and gets its candidates back.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from rnnserve.backends.contract import FIRST_STEP, NO_TOKEN, Arrival, Candidates, Ints, Rows
from rnnserve.backends.gpu import shapes
from rnnserve.backends.gpu.buffers import (
    FORCED,
    PARENTS,
    PENALTY_OFFSETS,
    SEEDS,
    TEMPERATURES,
    Buffers,
    Tensors,
)
from rnnserve.backends.gpu.device import Device
from rnnserve.backends.gpu.kernels import DecodingKernels, Selection
from rnnserve.backends.gpu.shapes import TOLERANCE, GpuPrecision
from rnnserve.backends.gpu.stream import Stream, Transfer
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import Capacity, Model


class Runner(Protocol):
    """Enqueues the graphs on the buffers' stream."""

    name: str

    def encode(self, tensors: Tensors) -> None: ...

    def step(self, bucket: int) -> None: ...


class GpuBackend:
    def __init__(
        self,
        device: Device,
        model: Model,
        capacity: Capacity,
        precision: GpuPrecision,
        open_runner: Callable[[Buffers], Runner],
    ) -> None:
        self._device, self._model, self._capacity = device, model, capacity
        self._buckets = shapes.buckets(capacity)
        self._lengths = np.zeros(capacity.slots, np.int32)  # zero where a slot is free
        self._previous_rows = 0
        with device.current():
            self._stream = Stream(device)
            self._kernels = DecodingKernels(device, precision, self._stream.handle)
            self._buffers = Buffers(self._stream, model, capacity, precision)
            self._penalties = Transfer(self._stream, {})
            self._results = Transfer(self._stream, {})
            self._stream.synchronize()
            self._runner = open_runner(self._buffers)
        self.name = self._runner.name
        self.tolerance = TOLERANCE[precision]

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        batch = shapes.encoder_batch(self._capacity)
        by_length = sorted(arrivals, key=lambda arrival: len(arrival.source))
        with self._device.current():
            for start in range(0, len(by_length), batch):
                self._encode(by_length[start : start + batch])

    def step(self, rows: Rows) -> Candidates:
        self._check(rows)
        count = len(rows.slots)
        bucket = self._buckets[bisect.bisect_left(self._buckets, count)]
        lengths = self._lengths[rows.slots]
        buffers, inputs = self._buffers, self._buffers.rows.addresses
        with self._device.current():
            self._send(rows, lengths, bucket)
            self._kernels.gather_states(
                bucket,
                buffers.state_table,
                buffers.state_count,
                inputs[PARENTS],
                inputs[names.SLOTS],
            )
            self._runner.step(bucket)
            self._previous_rows = count
            return self._select(rows, int(lengths.max()) if rows.attention else 0)

    def release(self, slots: Sequence[int]) -> None:
        self._lengths[list(slots)] = 0

    def _encode(self, arrivals: Sequence[Arrival]) -> None:
        slots = np.array([arrival.slot for arrival in arrivals], np.int32)
        lengths = np.array([len(arrival.source) for arrival in arrivals], np.int32)
        _require_within("a slot", slots, 0, self._capacity.slots)
        _require_within("a source's length", lengths, 1, self._capacity.source_length + 1)
        source = np.zeros((len(arrivals), lengths.max()), np.int32)
        for row, arrival in zip(source, arrivals, strict=True):
            row[: len(arrival.source)] = arrival.source
        _require_within("a source token", source, 0, self._model.source_vocabulary)

        inputs = {names.SOURCE: source.ravel(), names.LENGTHS: lengths, names.SLOTS: slots}
        transfer = self._buffers.arrivals
        transfer.send(inputs)
        tensors = self._buffers.encoder_tensors(*source.shape)
        self._runner.encode(tensors)
        for name, pool in self._buffers.pool.items():
            self._kernels.copy_rows(
                len(arrivals), tensors[name].row, pool.row, transfer.addresses[names.SLOTS]
            )
        self._stream.synchronize()  # the next batch reuses the pinned arrays
        self._lengths[slots] = lengths

    def _check(self, rows: Rows) -> None:
        """A bad index on the device would read other memory, or end the whole CUDA context."""
        vocabulary = self._model.target_vocabulary
        if not 1 <= len(rows.slots) <= self._capacity.rows or rows.top_k < 1:
            raise ValueError(f"a step takes 1 to {self._capacity.rows} rows, and a positive top_k")
        _require_within("a slot", rows.slots, 0, self._capacity.slots)
        if not self._lengths[rows.slots].all():
            raise ValueError("a row's slot holds no sentence")
        _require_within("a parent", rows.parents, FIRST_STEP, self._previous_rows)
        if rows.forced is not None:
            _require_within("a forced token", rows.forced, NO_TOKEN, vocabulary)
        if rows.penalty_offsets is not None and rows.penalty_tokens is not None:
            _require_within("a penalised token", rows.penalty_tokens, 0, vocabulary)
            _require_within("an offset", rows.penalty_offsets, 0, len(rows.penalty_tokens) + 1)

    def _send(self, rows: Rows, lengths: Ints, bucket: int) -> None:
        count, arrays = len(rows.slots), self._buffers.rows.arrays
        for name, given, padding in (
            (names.TOKENS, rows.tokens, 0),
            (names.SLOTS, rows.slots, self._capacity.slots),
            (names.LENGTHS, lengths, 1),
            (PARENTS, rows.parents, FIRST_STEP),
        ):
            arrays[name][:count] = given
            arrays[name][count:bucket] = padding
        arrays[FORCED][:count] = NO_TOKEN if rows.forced is None else rows.forced
        arrays[TEMPERATURES][:count] = 0 if rows.temperatures is None else rows.temperatures
        arrays[SEEDS][:count] = 0 if rows.seeds is None else rows.seeds
        arrays[PENALTY_OFFSETS][: count + 1] = 0
        if rows.penalty_tokens is not None and rows.penalty_factors is not None:
            arrays[PENALTY_OFFSETS][: count + 1] = rows.penalty_offsets
            self._penalties.send({"tokens": rows.penalty_tokens, "factors": rows.penalty_factors})
        self._buffers.rows.upload()

    def _select(self, rows: Rows, attended: int) -> Candidates:
        count, buffers, results = len(rows.slots), self._buffers, self._results
        results.arrange(
            {
                "tokens": (np.int32, count * rows.top_k),
                "log_probabilities": (np.float32, count * rows.top_k),
                "attention": (np.float32, count * attended),
            }
        )
        inputs = buffers.rows.addresses
        selection = Selection(
            logits=buffers.logits.address,
            scratch=buffers.scratch.address,
            forced=inputs[FORCED],
            penalty_offsets=inputs[PENALTY_OFFSETS],
            penalty_tokens=self._penalties.addresses.get("tokens", 0),
            penalty_factors=self._penalties.addresses.get("factors", 0),
            temperatures=inputs[TEMPERATURES],
            seeds=inputs[SEEDS],
            tokens=results.addresses["tokens"],
            log_probabilities=results.addresses["log_probabilities"],
            vocabulary=self._model.target_vocabulary,
            top_k=rows.top_k,
        )
        self._kernels.select(count, selection)
        if attended:
            trimmed = (results.addresses["attention"], attended * np.float32().itemsize)
            self._kernels.copy_rows(count, buffers.weights.row, trimmed)
        results.download()
        self._stream.synchronize()
        # Copies, because pinned memory is freed with the back end.
        tokens, log_probabilities, attention = (
            array.reshape(count, len(array) // count).copy() for array in results.arrays.values()
        )
        return Candidates(tokens, log_probabilities, attention if attended else None)


def _require_within(what: str, values: Ints, least: int, end: int) -> None:
    if values.size and not (least <= values.min() and values.max() < end):
        raise ValueError(f"{what} is outside {least} to {end - 1}")
