"""Chooses the rates of a sweep, and of a search for the highest rate that is sustained."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from rnnserve.loadtest.report import Answer, Repeat, Run

Measure = Callable[[float], Run]

_SHARES_OF_CAPACITY = (0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 1.0, 1.1)
_STRIDE = 1.4
_PRECISION = 1.05  # a search ends when a passing and a failing rate are this close


def rates_around(capacity: float) -> Iterator[float]:
    """Closer together where the curve is expected to bend."""
    yield from (capacity * share for share in _SHARES_OF_CAPACITY)
    yield from rates_from(capacity * _SHARES_OF_CAPACITY[-1] * _STRIDE)


def rates_from(first: float) -> Iterator[float]:
    return (first * _STRIDE**number for number in itertools.count())


def sweep(measure: Measure, rates: Iterable[float], highest: float) -> list[Run]:
    """Walk up until the server or the client saturates."""
    runs = []
    for rate in rates:
        runs.append(run := measure(min(_rounded(rate), highest)))
        if run.saturated or run.client_limited or run.interrupted or run.rate == highest:
            break
    return runs


def search(measure: Measure, first: float, lowest: float, highest: float) -> list[Run]:
    """Bracket the limit, then bisect."""
    runs = []
    passing, failing = 0.0, math.inf
    rate = _rounded(first)
    while True:
        rate = min(max(rate, lowest), highest)
        runs.append(run := measure(rate))
        if run.sustained:
            passing = rate
        else:
            failing = rate
        if run.interrupted or failing <= max(lowest, passing * _PRECISION) or passing >= highest:
            return runs
        if failing == math.inf:
            rate = _rounded(passing * 2)
        else:
            rate = _rounded(math.sqrt(passing * failing) if passing else failing / 4)


def conclude(runs: Sequence[Run]) -> tuple[Answer, Run]:
    """The answer, and the step that shows it: the best one, or the lightest if none passed."""
    by_rate = sorted(runs, key=lambda run: run.rate or 0)
    passed = [index for index, run in enumerate(by_rate) if run.sustained]
    shown = by_rate[passed[-1] if passed else 0]
    # The step above the answer tells what gave way. Without one, the last step tells why it ended.
    above = by_rate[passed[-1] + 1 :] if passed else by_rate
    answer = Answer(rate=shown.rate if passed else None, limited_by="server")
    if runs[-1].interrupted:
        answer.limited_by = "interrupt"
    elif (above or [shown])[0].client_limited:
        answer.limited_by = "client"
    elif not above:
        answer.limited_by = "max-rate"
    return answer, shown


def repeat_deciding_steps(measure: Measure, runs: Sequence[Run], answer: Answer) -> list[Repeat]:
    """The answer's step, and the failure above it. One noisy step can move the answer far."""
    if answer.limited_by == "interrupt":
        return []
    above = [run for run in runs if (run.rate or 0) > (answer.rate or 0)]
    deciding = [run for run in runs if run.rate == answer.rate][:1]
    deciding += sorted(above, key=lambda run: run.rate or 0)[:1]
    repeats = []
    for run in deciding:
        assert run.rate is not None
        if (again := measure(run.rate)).interrupted:
            break
        agrees = again.sustained == run.sustained
        repeats.append(Repeat(rate=run.rate, sustained=again.sustained, agrees=agrees))
    return repeats


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
