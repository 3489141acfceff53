"""A report as sentences and table cells for the page, and as plain text for a terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from rnnserve.api.errors import printable
from rnnserve.loadtest.report import PERCENTILES, Report, Run, Spread, Verdict

Rows = list[list[str]]

FOOTNOTE = "* Too few samples: fewer than 10 lie beyond this percentile."
STEP_HEADER = ["calls/s", "ok/s", "goodput/s", "failed", "p50 ms", "p99 ms", "max ms", "result"]

_LIMITS = {
    "server": "",
    "client": " The client gave out before the server did: add --workers or more cores.",
    "max-rate": " The test ended at --max-rate, so the server may take more.",
    "interrupt": " The test was stopped before it found the limit.",
}

_LONGEST_LINE = 400


def number(value: float) -> str:
    decimals = 0 if value >= 1000 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def facts(run: Run) -> Iterator[tuple[str, str]]:
    stopped = " (stopped early)" if run.interrupted else ""
    yield "Load", f"{run.load}, for {round(run.duration_s, 1):g} s{stopped}"
    unsent = f", {run.not_sent:,} not sent" if run.not_sent else ""
    yield "Calls", f"{run.sent:,} sent, {run.ok:,} ok, {run.errors:,} failed{unsent}"
    for status, count in run.errors_by_status.items():
        yield "Failed", f"{count:,} {status}: {run.error_messages.get(status, '')}"
    tokens = f", {run.tokens_per_s:,.0f} tokens/s" if run.tokens_per_s else ""
    yield "Throughput", f"{number(run.throughput_per_s)} calls/s{tokens}"
    if run.objectives:
        yield "Goodput", f"{number(run.goodput_per_s)} calls/s"
    for verdict in run.objectives:
        yield "Objective", _verdict(verdict)


def findings(report: Report) -> Iterator[tuple[str, str]]:
    """What holds for the test as a whole."""
    if report.tested:
        yield (
            "Tested",
            "; ".join(f"{name} {value}" for name, value in report.tested.items() if value),
        )
    if checks := [run.verification for run in report.runs if run.verification]:
        checked, wrong = sum(c.checked for c in checks), sum(c.wrong for c in checks)
        if wrong:
            yield "Verified", f"{wrong:,} of {checked:,} replies DIFFER from the idle server's"
        else:
            yield "Verified", f"{checked:,} replies equal the idle server's"
        for example in [example for check in checks for example in check.examples][:3]:
            texts = example.idle != example.loaded
            idle = example.idle if texts else example.idle_scores
            loaded = example.loaded if texts else example.loaded_scores
            yield "Differs", f"{example.source} gave {idle} idle and {loaded} under load"
    if not (answer := report.answer):
        return
    yield "Answer", _answer(report, answer.rate) + _LIMITS[answer.limited_by]
    if answer.replicas:
        yield (
            "Replicas",
            f"{answer.replicas:,} like this one for {answer.target_rate:,g} calls/s, with even "
            "balancing and none to spare.",
        )


def warnings(report: Report) -> Iterator[str]:
    yield from report.warnings
    for repeat in report.answer.repeats if report.answer else ():
        if not repeat.agrees:
            first, then = ("failed", "passed") if repeat.sustained else ("passed", "failed")
            yield (
                f"{repeat.rate:,g} calls/s {first}, and then {then} when it was repeated, so the "
                "answer is not reliable. Raise --duration, or use a quieter machine."
            )


def latency_rows(run: Run) -> Rows:
    """With a header. Rows that have nothing to say are left out."""
    spreads = {
        "latency": run.latency_ms,
        "  queue": run.queue_ms,
        "  compute": run.compute_ms,
        "  rest": run.rest_ms,
        "all calls": run.all_calls_ms if run.errors or run.not_sent else Spread(),
        "failed calls": run.failed_ms,
        "first token": run.first_token_ms,
        "between tokens": run.between_tokens_ms,
        "send lag": run.send_lag_ms,
    }
    columns = ["mean", *PERCENTILES, "max"]
    return [["ms", *columns]] + [
        [name, *(cell(spread, column) for column in columns)]
        for name, spread in spreads.items()
        if spread.count
    ]


def step_row(run: Run) -> list[str]:
    """Under STEP_HEADER. Failed calls rank last in the percentiles."""
    return [
        f"{run.rate:,g}" if run.rate else number(run.offered_per_s),
        number(run.throughput_per_s),
        number(run.goodput_per_s),
        f"{run.errors + run.not_sent:,}",
        *(cell(run.all_calls_ms, name) for name in ("p50", "p99", "max")),
        _result(run),
    ]


def cell(spread: Spread, name: str) -> str:
    value = spread.figure(name)
    if value is None:
        return "failed" if spread.count and name != "mean" else "-"
    return number(value) + "*" * (name in spread.too_few_samples)


def _result(run: Run) -> str:
    troubles = {
        "stopped": run.interrupted,
        "missed": not run.meets_objectives,
        "saturated": run.saturated,
        "client-limited": run.client_limited,
    }
    return ", ".join(name for name, present in troubles.items() if present) or "ok"


def _verdict(verdict: Verdict) -> str:
    measured = "too few calls succeeded"
    if verdict.measured is not None:
        doubt = ", from too few samples" if verdict.too_few_samples else ""
        measured = f"measured {number(verdict.measured)} {verdict.unit}{doubt}"
    return f"{verdict.objective} {'met' if verdict.met else 'MISSED'} ({measured})"


def _answer(report: Report, rate: float | None) -> str:
    objectives = ", ".join(verdict.objective for verdict in report.objectives)
    condition = f"meets {objectives}" if objectives else "the server keeps up with"
    if rate is None:
        return f"No rate was found that {condition}."
    return (
        f"The highest rate that {condition} is {rate:,g} calls/s, "
        f"with a goodput of {number(report.goodput_per_s)} calls/s."
    )


def step_line(cells: Sequence[str]) -> str:
    """One row of a sweep's table, which is printed while the sweep goes on."""
    return f"{''.join(_figure(cell, 11) for cell in cells[:-1])}  {cells[-1]}"


def summary(report: Report) -> str:
    rows = latency_rows(report)
    table = [f"{row[0]:<14}{''.join(_figure(cell, 10) for cell in row[1:])}" for row in rows]
    if any(cell.endswith("*") for row in rows for cell in row):
        table.append(FOOTNOTE)
    blocks = [
        list(_labelled(facts(report))),
        table if len(rows) > 1 else [],
        [f"warning: {warning}" for warning in warnings(report)],
        list(_labelled(findings(report))),
    ]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks if block)


def _figure(cell: str, width: int) -> str:
    """Digits line up, with or without a star."""
    return (cell if cell.endswith("*") else f"{cell} ").rjust(width)


def _labelled(facts: Iterable[tuple[str, str]]) -> Iterator[str]:
    encoding = sys.stdout.encoding
    for name, text in facts:
        shown = printable(text[:_LONGEST_LINE])
        shown = shown.encode(encoding, "backslashreplace").decode(encoding)
        yield f"{name:<12}{shown}"
