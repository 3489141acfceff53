"""The charts of a report. Each takes several reports, and lays them over each other."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from rnnserve.loadtest.chart import COLOURS, DASHED, DOTTED, Axis, Line, chart
from rnnserve.loadtest.report import Report

_LATENCY = Axis("latency (ms)", logarithmic=True)
_TIME = Axis("time (s)")
_MOST_NINES = 8


def coloured(reports: Sequence[Report]) -> Iterator[tuple[Report, str]]:
    return zip(reports, itertools.cycle(COLOURS))


def latency_against_throughput(reports: Sequence[Report]) -> Element:
    lines = [
        _line(
            f"{report.label}: {name}",
            ((run.throughput_per_s, run.latency_ms.figure(name)) for run in report.runs),
            colour,
            dashes,
        )
        for report, colour in coloured(reports)
        for name, dashes in (("p99", "none"), ("p50", DASHED))
    ]
    return chart(lines, Axis("throughput (successful calls/s)"), _LATENCY)


def latency_by_percentile(reports: Sequence[Report]) -> Element:
    lines = [
        _line(report.label, ((_nines(p), ms) for p, ms in report.percentile_curve), colour)
        for report, colour in coloured(reports)
    ]
    furthest = max((nines for line in lines for nines, _ in line.points), default=0)
    ticks = [
        (float(n), f"{100 - 100 / 10**n:.10g}") for n in range(max(1, math.ceil(furthest)) + 1)
    ]
    ticks.insert(1, (_nines(50), "50"))
    return chart(lines, Axis("percentile", ticks=ticks), _LATENCY)


def latency_over_time(reports: Sequence[Report]) -> Element:
    return chart(
        _timelines(reports, p99_ms=("p99", "none"), p50_ms=("p50", DASHED)), _TIME, _LATENCY
    )


def rates_over_time(reports: Sequence[Report]) -> Element:
    shown = {"ok_per_s": ("ok", "none"), "sent_per_s": ("sent", DASHED)}
    if any(report.errors for report in reports):
        shown["errors_per_s"] = ("failed", DOTTED)
    return chart(_timelines(reports, **shown), _TIME, Axis("calls/s"))


def _timelines(reports: Sequence[Report], **shown: tuple[str, str]) -> list[Line]:
    """Each keyword is a field of `Moment`, with the name and dashes of its line."""
    return [
        _line(
            f"{report.label}: {name}",
            ((moment.time_s, getattr(moment, field)) for moment in report.timeline),
            colour,
            dashes,
        )
        for report, colour in coloured(reports)
        for field, (name, dashes) in shown.items()
    ]


def _line(
    name: str, points: Iterable[tuple[float, float | None]], colour: str, dashes: str = "none"
) -> Line:
    return Line(name, [(x, y) for x, y in points if y is not None], colour, dashes)


def _nines(percentile: float) -> float:
    return -math.log10(max(1 - percentile / 100, 10.0**-_MOST_NINES))
