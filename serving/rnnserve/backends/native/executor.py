"""The `cpu` back end: the whole step in one native call, over weights that threads share."""

import logging
import platform
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rnnserve.api.errors import BundleError, InputError
from rnnserve.backends.contract import CPU_TOLERANCE, Arrival, Backend, Candidates, Rows
from rnnserve.backends.native.lowering import Lowering, UnknownOperatorError
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import ENCODER, SHORTLIST, STEP, WEIGHT_FILE, Capacity, signature_of
from rnnserve.bundle.reader import Bundle
from rnnserve.bundle.weights import read_graph, read_shortlist, read_tensor
from rnnserve.compiled import _kernels

_log = logging.getLogger(__name__)

# A smaller model's step is so short that helpers would mostly watch, on cores that others need.
_LARGE_MODEL_BYTES = 32 << 20


class CpuBackend:
    name = "cpu"

    def __init__(self, new_session: Callable[[], _kernels.Session], tolerance: float) -> None:
        self.new_session = new_session
        self.session = new_session()
        self.tolerance = tolerance

    def admit(self, arrivals: Sequence[Arrival]) -> list[int]:
        return self.session.admit(arrivals)

    def step(self, rows: Rows) -> Candidates:
        return Candidates(*self.session.step(rows))

    def release(self, slots: Sequence[int]) -> None:
        self.session.release(slots)


def open_cpu(bundle: Bundle, capacity: Capacity, workers: int) -> list[Backend]:
    try:
        _kernels.instruction_set()
    except ValueError as error:
        raise InputError(f"{error}.") from None
    try:
        new_session = _session_maker(bundle, capacity, workers)
        tolerance = CPU_TOLERANCE[bundle.manifest.precision]
        return [CpuBackend(new_session, tolerance) for _ in range(workers)]
    except UnknownOperatorError as operator:
        from rnnserve.backends.onnx_cpu import open_onnx_cpu

        # A wider signature says as much itself, so only a surprise is worth a warning.
        level = logging.INFO if bundle.manifest.signature else logging.WARNING
        _log.log(level, "using ONNX Runtime, since the native executor lacks %s", operator)
        return open_onnx_cpu(bundle, capacity, workers)
    except (ValueError, TypeError, LookupError) as error:
        cause = str(error).splitlines()[0]
        raise BundleError(f"{bundle.path} has broken graphs ({cause}). Export it again.") from error


def _session_maker(
    bundle: Bundle, capacity: Capacity, threads: int
) -> Callable[[], _kernels.Session]:
    model, signature = bundle.manifest.model, signature_of(bundle.manifest)
    if signature.alone or any(port.per_position for port in signature.states):
        raise UnknownOperatorError("a way to run graphs that came as ONNX")

    def lowering(name: str) -> Lowering:
        return Lowering(read_graph(bundle, name).graph, partial(read_tensor, bundle), signature)

    encoder, decoder = lowering(ENCODER).encoder(), lowering(STEP)
    step, head, output = decoder.step(bundle.manifest.target.unknown or 0)
    vs = [decoder.vs[pool] for pool in range(len(signature.memory) // 2)]
    inputs = [port.name for port in signature.inputs]
    inputs += [names.COPY_TOKENS] * (signature.head == "copy")
    is_large = bundle.manifest.files[WEIGHT_FILE].size > _LARGE_MODEL_BYTES
    team = _kernels.Team(threads) if threads > 1 and is_large else None
    shortlist = None
    if SHORTLIST in bundle.manifest.files:
        lists = read_shortlist(bundle.file(SHORTLIST), model.source_vocabulary)
        shortlist = _kernels.Shortlist(output, lists.common, lists.offsets, lists.targets)
    sizes = capacity.slots, capacity.rows
    return partial(_kernels.Session, encoder, step, head, vs, shortlist, *sizes, inputs, team)


def describe_cpu() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{named[1] if named else platform.machine()}, {_kernels.instruction_set()} kernels"
