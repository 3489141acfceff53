"""The precisions and shapes that a GPU back end runs, and that engines are built for."""

from typing import Literal, NamedTuple

import numpy as np

from rnnserve.backends.contract import CPU_TOLERANCE
from rnnserve.bundle.manifest import Capacity

GpuPrecision = Literal["fp32", "fp16"]

FLOATS: dict[GpuPrecision, type[np.generic]] = {"fp32": np.float32, "fp16": np.float16}

# How far a log-probability may be from the CPU's. An fp16 logit of 16 alone rounds by 0.008.
TOLERANCE: dict[GpuPrecision, float] = {"fp32": CPU_TOLERANCE["fp32"], "fp16": 0.1}

_LARGEST_ENCODER_BATCH = 64  # its activations are reserved for this many longest sentences
_USUAL_ENCODER_BATCH = 16
_USUAL_SOURCE_LENGTH = 32
_USUAL_ROWS = 128


class Range(NamedTuple):
    least: int
    usual: int  # TensorRT chooses its kernels for this size
    most: int


def pool_slots(capacity: Capacity) -> int:
    """One more than are asked for: the last serves the rows that pad a bucket."""
    return capacity.slots + 1


def encoder_batch(capacity: Capacity) -> int:
    return min(capacity.slots, _LARGEST_ENCODER_BATCH)


def buckets(capacity: Capacity) -> list[int]:
    """The row counts that a step is padded to: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    sizes = [1, 2, 4, *(base << shift for shift in range(12) for base in (8, 12))]
    return [*(size for size in sizes if size < capacity.rows), capacity.rows]


def encoder_ranges(capacity: Capacity) -> dict[str, Range]:
    return {
        "batch": _up_to(encoder_batch(capacity), _USUAL_ENCODER_BATCH),
        "length": _up_to(capacity.source_length, _USUAL_SOURCE_LENGTH),
    }


def step_ranges(capacity: Capacity) -> dict[str, Range]:
    # A server with lower limits than the bundle's has a smaller pool.
    return {
        "rows": _up_to(capacity.rows, _USUAL_ROWS),
        "pool": _up_to(pool_slots(capacity), pool_slots(capacity)),
        "length": _up_to(capacity.source_length, capacity.source_length),
    }


def _up_to(most: int, usual: int) -> Range:
    return Range(1, min(usual, most), most)
