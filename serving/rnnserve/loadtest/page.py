"""One or several reports as a single web page that loads nothing and runs no script."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from rnnserve.loadtest import wording
from rnnserve.loadtest.charts import (
    coloured,
    latency_against_throughput,
    latency_by_percentile,
    latency_over_time,
    rates_over_time,
)
from rnnserve.loadtest.report import Report

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
       max-width: 1160px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.8em }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr));
          gap: 1.5em; margin-top: 1.5em }
figure { margin: 0 } svg { width: 100%; height: auto } figcaption { font-weight: 600 }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: right; border-bottom: 1px solid #e4e4e4;
         white-space: pre }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
dl { display: grid; grid-template-columns: 8em 1fr; gap: .1em 1em }
dt, small, summary { color: #666 } dd { margin: 0 }
.warning { background: #fff4e0; border-left: 4px solid #e69f00; padding: .4em .8em }
"""
_CHARTS = {
    "Latency against throughput": latency_against_throughput,
    "Latency by percentile": latency_by_percentile,
    "Latency over time, by when a call was due": latency_over_time,
    "Calls over time": rates_over_time,
}


_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


class Html(str):
    """Markup. Any other string is text, and is escaped on its way into a page."""


def to_html(reports: Sequence[Report]) -> str:
    head = _tag(
        "head",
        Html(_HEAD),
        _tag("title", f"Load test: {', '.join(report.label for report in reports)}"),
        _tag("style", Html(_STYLE)),
    )
    figures = [
        _tag("figure", _tag("figcaption", name), Html(f(reports))) for name, f in _CHARTS.items()
    ]
    sections = [_tag("section", *_details(*pair)) for pair in coloured(reports)]
    body = _tag(
        "body",
        _tag("h1", "rnnserve load test"),
        _table([["", *wording.STEP_HEADER], *([r.label, *wording.step_row(r)] for r in reports)]),
        _tag("small", f"Failed calls rank last here and are not in the charts. {wording.FOOTNOTE}"),
        _tag("div", *figures, class_="charts"),
        *sections,
    )
    page = _tag("html", head, body, lang="en")
    return f"<!doctype html>\n{page}\n"


def _details(report: Report, colour: str) -> Iterator[Html]:
    yield _tag("h2", _tag("span", "● ", style=f"color: {colour}"), report.label)
    yield _definitions([*wording.findings(report), *wording.facts(report)])
    for warning in wording.warnings(report):
        yield _tag("p", f"Warning: {warning}", class_="warning")
    yield _table(wording.latency_rows(report))
    if report.steps:
        yield _table([wording.STEP_HEADER, *map(wording.step_row, report.steps)])
    settings = _definitions([("started", report.started), *report.settings.items()])
    yield _tag("details", _tag("summary", "Settings"), settings, open="")


def _definitions(pairs: Iterable[tuple[str, str]]) -> Html:
    return _tag(
        "dl", *(part for name, text in pairs for part in (_tag("dt", name), _tag("dd", text)))
    )


def _table(rows: wording.Rows) -> Html:
    header = _tag("tr", *(_tag("th", cell) for cell in rows[0]))
    lines = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[1:])
    return _tag("div", _tag("table", header, *lines), class_="table")


def _tag(name: str, /, *children: str, **attributes: str) -> Html:
    listed = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{listed}>{content}</{name}>")
