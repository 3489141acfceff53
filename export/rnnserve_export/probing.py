"""Records a new bundle's probe sentences, and checks them against independent implementations."""

import importlib.util
import random
from collections.abc import Sequence

import numpy as np

from rnnserve.api.errors import EngineError
from rnnserve.backends.contract import CPU_TOLERANCE, FIRST_STEP, Arrival, Backend, Rows
from rnnserve.backends.native.executor import open_cpu
from rnnserve.backends.probes import check_probes, force, largest_difference
from rnnserve.bundle.manifest import Manifest, Probe
from rnnserve.bundle.reader import Bundle
from rnnserve.tokenizers.codec import load_codec
from rnnserve_export.description import size_of
from rnnserve_models.spec import ModelSpec

_SOURCE_LENGTHS = (1, 5, 17)
_INT8_SOURCE_LENGTHS = tuple(range(4, 20)) * 2
_TARGET_LENGTH, _LONGEST_PROBE = 8, 256
_COMMON_TOKENS = 2000  # vocabularies list frequent tokens first


def make_probes(bundle: Bundle, lengths: Sequence[int] = _SOURCE_LENGTHS) -> tuple[Probe, ...]:
    """Seeded random sources, each with the model's own greedy continuation."""
    manifest = bundle.manifest
    backend = open_cpu(bundle, manifest.capacity, 1)[0]
    chooser = random.Random(0)
    ids = range(min(manifest.model.source_vocabulary, _COMMON_TOKENS))
    enclose = load_codec(bundle, "source").enclose
    sources = (
        tuple(enclose(chooser.choices(ids, k=length)))[:_LONGEST_PROBE] for length in lengths
    )
    return tuple(_greedy(backend, manifest, s[: manifest.capacity.source_length]) for s in sources)


def compare_paths(bundle: Bundle, spec: ModelSpec) -> list[str]:
    """Raises EngineError unless ONNX Runtime, and PyTorch if installed, agree with the probes."""
    from rnnserve.backends.onnx_cpu import open_onnx_cpu

    manifest = bundle.manifest
    difference = check_probes(open_onnx_cpu(bundle, manifest.capacity, 1)[0], bundle)
    findings = [f"probes: ONNX Runtime agrees within {difference:.1e} in log-probability"]
    if manifest.precision == "int8":  # meant to differ; `measure_int8` says by how much
        return findings
    if importlib.util.find_spec("torch") is None:
        return [
            *findings,
            "probes: not compared with rnnserve's own plain implementation, which needs torch",
        ]
    difference = _reference_difference(manifest, spec)
    if difference > CPU_TOLERANCE["fp32"]:
        raise EngineError(
            f"the bundle differs from the PyTorch reference by {difference:.3g} in "
            "log-probability, so it was not written. Please report this with the checkpoint."
        )
    return [
        *findings,
        f"probes: rnnserve's own plain implementation agrees within {difference:.1e}",
    ]


def measure_int8(bundle: Bundle, exact: Bundle) -> list[str]:
    """How much smaller `bundle` is than its fp32 twin, and how far its output moves."""
    backend = open_cpu(bundle, bundle.manifest.capacity, 1)[0]
    start = bundle.manifest.decoding.start
    moves = np.abs(
        [
            np.subtract(force(backend, start, probe.source, probe.target), probe.log_probabilities)
            for probe in make_probes(exact, _INT8_SOURCE_LENGTHS)
        ]
    )
    return [
        f"int8: {size_of(bundle)} in place of {size_of(exact)}; over {moves.size} probe tokens, "
        f"log-probabilities move by {moves.mean():.3f} on average and {moves.max():.3f} at most"
    ]


def _greedy(backend: Backend, manifest: Manifest, source: tuple[int, ...]) -> Probe:
    backend.admit([Arrival(0, source, full_vocabulary=True)])
    tokens, found = [manifest.decoding.start], list[float]()
    for _ in range(_TARGET_LENGTH):
        slot, parent, token = np.array([[0], [0 if found else FIRST_STEP], tokens[-1:]], np.int32)
        candidates = backend.step(Rows(slot, parent, token, 1))
        tokens.append(int(candidates.tokens[0, 0]))
        found.append(float(candidates.log_probabilities[0, 0]))
        if not np.isfinite(found[-1]):
            raise EngineError("the model gives numbers that are not finite. Check its weights.")
    backend.release([0])
    return Probe(source=source, target=tuple(tokens[1:]), log_probabilities=tuple(found))


def _reference_difference(manifest: Manifest, spec: ModelSpec) -> float:
    from rnnserve_models.reference import Reference

    reference = Reference(spec)
    differences: list[float] = []
    for probe in manifest.probes:
        table, _ = reference.force(probe.source, [manifest.decoding.start, *probe.target[:-1]])
        expected = [float(row[token]) for row, token in zip(table, probe.target, strict=True)]
        differences.append(largest_difference(probe.log_probabilities, expected))
    return max(differences)
