"""Forces known sentences through a back end, so that it can check itself on any machine."""

from collections.abc import Mapping, Sequence

import numpy as np

from rnnserve.api.errors import EngineError
from rnnserve.backends.contract import FIRST_STEP, Arrival, Backend, Rows
from rnnserve.bundle.reader import Bundle


def force(
    backend: Backend,
    start: int,
    source: Sequence[int],
    target: Sequence[int],
    inputs: Mapping[str, Sequence[int]] | None = None,
) -> list[float]:
    """The log-probability of each token of `target`. It uses slot 0 of an idle back end."""

    def row(value: int) -> np.typing.NDArray[np.int32]:
        return np.array([value], np.int32)

    backend.admit([Arrival(0, source, full_vocabulary=True, inputs=inputs or {})])
    found: list[float] = []
    for previous, token in zip([start, *target], target, strict=False):
        rows = Rows(row(0), row(0 if found else FIRST_STEP), row(previous), 1, forced=row(token))
        found.append(float(backend.step(rows).log_probabilities[0, 0]))
    backend.release([0])
    return found


def largest_difference(found: Sequence[float], expected: Sequence[float]) -> float:
    """Relative below a log-probability of -10, where rounding grows and no search looks."""
    gaps = np.abs(np.subtract(found, expected)) / np.maximum(1, np.abs(expected) / 10)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def check_probes(backend: Backend, bundle: Bundle) -> float:
    """Returns the largest difference from the log-probabilities recorded at export."""
    manifest = bundle.manifest
    found: list[float] = []
    expected: list[float] = []
    for probe in manifest.probes:
        found += force(backend, manifest.decoding.start, probe.source, probe.target, probe.inputs)
        expected += probe.log_probabilities
    difference = largest_difference(found, expected)
    if difference > backend.tolerance:
        raise EngineError(
            f"the {backend.name} back end differs from the probes of {bundle.path} by "
            f"{difference:.3g} in log-probability, past its tolerance of {backend.tolerance:g}. "
            "Use another --backend or precision, or export the bundle again."
        )
    return difference
