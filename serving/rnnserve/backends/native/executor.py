"""The `cpu` back end: the whole step in one native call, over weights that threads share."""

import logging
from collections.abc import Sequence
from functools import partial

from rnnserve.api.errors import BundleError, InputError
from rnnserve.backends.contract import CPU_TOLERANCE, Arrival, Backend, Candidates, Rows
from rnnserve.backends.native.lowering import Lowering, UnknownOperatorError
from rnnserve.bundle.manifest import ENCODER, SHORTLIST, STEP, Capacity
from rnnserve.bundle.reader import Bundle
from rnnserve.bundle.signature import wider_needs
from rnnserve.bundle.weights import read_graph, read_shortlist, read_tensor
from rnnserve.compiled import _kernels

_log = logging.getLogger(__name__)


class CpuBackend:
    name = "cpu"

    def __init__(self, session: _kernels.Session, tolerance: float) -> None:
        self.session = session
        self.tolerance = tolerance

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        self.session.admit([arrival[:3] for arrival in arrivals])

    def step(self, rows: Rows) -> Candidates:
        return Candidates(*self.session.step(rows))

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.session.release(slot)


def open_cpu(bundle: Bundle, capacity: Capacity, workers: int) -> list[Backend]:
    try:
        _kernels.instruction_set()
    except ValueError as error:
        raise InputError(f"{error}.") from None
    try:
        sessions = _sessions(bundle, capacity, workers)
    except UnknownOperatorError as operator:
        from rnnserve.backends.onnx_cpu import open_onnx_cpu

        # A wider signature says as much itself, so only a surprise is worth a warning.
        level = logging.INFO if bundle.manifest.signature else logging.WARNING
        _log.log(level, "using ONNX Runtime, since the native executor lacks %s", operator)
        return open_onnx_cpu(bundle, capacity, workers)
    except (ValueError, TypeError, LookupError) as error:
        cause = str(error).splitlines()[0]
        raise BundleError(f"{bundle.path} has broken graphs ({cause}). Export it again.") from error
    return [CpuBackend(session, CPU_TOLERANCE[bundle.manifest.precision]) for session in sessions]


def _sessions(bundle: Bundle, capacity: Capacity, count: int) -> list[_kernels.Session]:
    if bundle.manifest.signature is not None:
        raise UnknownOperatorError(" and ".join(wider_needs(bundle.manifest.signature)))
    model = bundle.manifest.model

    def lowering(name: str) -> Lowering:
        graph = read_graph(bundle, name).graph
        return Lowering(graph, partial(read_tensor, bundle), model.value_size)

    encoder = lowering(ENCODER).encoder(len(model.state_sizes))
    decoder = lowering(STEP)
    step, output = decoder.step(model.state_sizes)
    shortlist = None
    if SHORTLIST in bundle.manifest.files:
        lists = read_shortlist(bundle.file(SHORTLIST), model.source_vocabulary)
        shortlist = _kernels.Shortlist(output, lists.common, lists.offsets, lists.targets)
    return [
        _kernels.Session(encoder, step, output, decoder.v, shortlist, capacity.slots, capacity.rows)
        for _ in range(count)
    ]
