"""The `cpu` back end: the whole step in one native call, over weights that threads share."""

import logging
from collections.abc import Sequence
from functools import partial

from rnnserve.api.errors import BundleError, InputError
from rnnserve.backends.contract import CPU_TOLERANCE, Arrival, Backend, Candidates, Rows
from rnnserve.backends.native.lowering import Lowering, UnknownOperatorError
from rnnserve.bundle import graph_names as names
from rnnserve.bundle.manifest import ENCODER, SHORTLIST, STEP, Capacity, Manifest, signature_of
from rnnserve.bundle.reader import Bundle
from rnnserve.bundle.weights import read_graph, read_shortlist, read_tensor
from rnnserve.compiled import _kernels

_log = logging.getLogger(__name__)


class CpuBackend:
    name = "cpu"

    def __init__(self, session: _kernels.Session, manifest: Manifest) -> None:
        signature = signature_of(manifest)
        self.session = session
        self.tolerance = CPU_TOLERANCE[manifest.precision]
        self._inputs = [port.name for port in signature.inputs]
        self._inputs += [names.COPY_TOKENS] * (signature.head == "copy")

    def admit(self, arrivals: Sequence[Arrival]) -> list[int]:
        return self.session.admit(
            [
                (slot, source, full, [given[name] for name in self._inputs])
                for slot, source, full, given in arrivals
            ]
        )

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
    return [CpuBackend(session, bundle.manifest) for session in sessions]


def _sessions(bundle: Bundle, capacity: Capacity, count: int) -> list[_kernels.Session]:
    model, signature = bundle.manifest.model, signature_of(bundle.manifest)
    if signature.alone or any(port.per_position for port in signature.states):
        raise UnknownOperatorError("a way to run graphs that came as ONNX")

    def lowering(name: str) -> Lowering:
        return Lowering(read_graph(bundle, name).graph, partial(read_tensor, bundle), signature)

    encoder, decoder = lowering(ENCODER).encoder(), lowering(STEP)
    step, head, output = decoder.step(bundle.manifest.target.unknown or 0)
    vs = [decoder.vs[pool] for pool in range(len(signature.memory) // 2)]
    shortlist = None
    if SHORTLIST in bundle.manifest.files:
        lists = read_shortlist(bundle.file(SHORTLIST), model.source_vocabulary)
        shortlist = _kernels.Shortlist(output, lists.common, lists.offsets, lists.targets)
    return [
        _kernels.Session(encoder, step, head, vs, shortlist, capacity.slots, capacity.rows)
        for _ in range(count)
    ]
