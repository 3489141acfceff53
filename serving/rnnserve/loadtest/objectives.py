"""Service-level objectives, as `--slo` spells them."""

import re
from dataclasses import dataclass

from rnnserve.api.errors import InputError
from rnnserve.loadtest.distribution import Distribution, too_few
from rnnserve.loadtest.report import Verdict

_NUMBER = r"\d*\.?\d+"
_LATENCY = re.compile(
    rf"(?P<first>ttft[.:_-])?(?:p(?P<percentile>{_NUMBER})|max)"
    rf"(?:=|<=?)(?P<limit>{_NUMBER})(?P<unit>us|ms|s)"
)
_ERRORS = re.compile(rf"errors(?:=|<=?)(?P<limit>{_NUMBER})%")
_MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000}


@dataclass(frozen=True)
class LatencyObjective:
    percentile: float
    limit_ms: float
    first_token: bool = False

    def judge(self, times: Distribution, failures: int) -> Verdict:
        """A failed call counts as a late one, so refusing calls cannot meet an objective."""
        (measured,) = times.at([self.percentile], failures)
        return Verdict(
            objective=str(self),
            measured=measured,
            unit="ms",
            met=measured is not None and measured <= self.limit_ms,
            too_few_samples=self.percentile < 100
            and too_few(times.count + failures, self.percentile),
        )

    def __str__(self) -> str:
        name = "max" if self.percentile == 100 else f"p{_plain(self.percentile)}"
        return f"{'ttft.' * self.first_token}{name}={_plain(self.limit_ms)}ms"


@dataclass(frozen=True)
class ErrorObjective:
    percent: float

    def judge(self, times: Distribution, failures: int) -> Verdict:
        measured = 100 * failures / max(1, times.count + failures)
        return Verdict(
            objective=str(self), measured=measured, unit="%", met=measured <= self.percent
        )

    def __str__(self) -> str:
        return f"errors={_plain(self.percent)}%"


Objective = LatencyObjective | ErrorObjective


def parse_objectives(text: str) -> list[Objective]:
    return [_parse(part) for part in text.split(",")]


def _plain(number: float) -> str:
    """With no exponent, so that it can be read back."""
    return f"{number:.12f}".rstrip("0").removesuffix(".")


def _parse(text: str) -> Objective:
    compact = "".join(text.lower().split())
    if (match := _ERRORS.fullmatch(compact)) and float(match["limit"]) < 100:
        return ErrorObjective(float(match["limit"]))
    if match := _LATENCY.fullmatch(compact):
        percentile = float(match["percentile"] or 100)
        limit = float(match["limit"]) * _MILLISECONDS[match["unit"]]
        if 0 < percentile <= 100 and limit > 0:
            return LatencyObjective(percentile, limit, first_token=bool(match["first"]))
    raise InputError(
        f"cannot read the objective {text.strip()!r}. "
        "Write it like p99=100ms, p99.9=1.5s, max=2s, ttft.p95=30ms or errors=0.1%."
    )
