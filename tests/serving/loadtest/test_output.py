import csv
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from rnnserve.api.errors import InputError, UnavailableError
from rnnserve.loadtest.page import to_html
from rnnserve.loadtest.report import Answer, Mismatch, Verification
from rnnserve.loadtest.report_files import Destinations, read_report, to_csv, to_json
from rnnserve.loadtest.wording import summary
from tests.serving.loadtest.made_up_runs import report_of, run_of

MARKUP = "</title></text></svg>\"'><script>document.body.remove()</script><img src=x> &amp; é"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def report_holding(text):
    """The text is in every place that a user or a server fills."""
    run = run_of([0.01] * 50 + [None] * 5, slo="p99=20ms")
    run.error_messages["RESOURCE_EXHAUSTED"] = text
    example = Mismatch(source=[text], idle=[text], loaded=[""], idle_scores=[], loaded_scores=[])
    run.verification = Verification(checked=50, wrong=1, examples=[example])
    return report_of(run, text, settings={"input": text})


def swept(label):
    steps = [run_of([rate / 10_000] * 40, rate) for rate in (100, 200, 400)]
    return report_of(steps[1], label, steps=steps, answer=Answer(rate=200, limited_by="server"))


def test_text_stays_text_in_the_page():
    page, plain = Page(to_html([report_holding(MARKUP)])), Page(to_html([report_holding("a")]))
    assert page.tags == plain.tags
    assert page.texts.count(MARKUP) >= 3


def test_text_stays_text_in_a_browser(tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    (tmp_path / "report.html").write_text(to_html([report_holding(MARKUP), swept("b")]), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()], capture_output=True, check=True
    )
    page = Page(shown.stdout.decode())
    assert MARKUP in page.texts
    assert page.tags.count("svg") == 4
    assert not {"script", "img"} & set(page.tags)


def test_the_page_loads_nothing():
    page = Page(to_html([swept("a")]))
    assert not {"src", "href"} & page.attributes
    assert "url(" not in "".join(page.texts)


def test_two_runs_share_each_chart():
    charts = to_html([swept("before"), swept("after")]).split("<svg")[1:]
    assert len(charts) == 4
    for chart in charts:
        drawn = chart.split("</svg>")[0]
        assert "before" in drawn
        assert "after" in drawn


@pytest.mark.parametrize("latencies", [[], [None] * 5, [0.01], [1e-9] * 3, [1e-5, 5000.0]])
def test_every_form_takes_an_empty_or_extreme_run(latencies):
    report = report_of(run_of(latencies, slo="p99=1s"))
    assert f"{len(latencies)} sent" in summary(report)
    assert Page(to_html([report])).tags.count("svg") == 4
    assert next(csv.DictReader(io.StringIO(to_csv([report]))))["sent"] == str(len(latencies))


def test_the_terminal_marks_doubtful_and_failed_percentiles_and_shows_no_escapes():
    text = summary(report_holding("\x1b[2J"))
    rows = {line[:14].strip(): line[14:].split() for line in text.splitlines()}
    assert rows["latency"] == ["10.0", "10.0", "10.0*", "10.0*", "10.0*", "10.0*", "10.0"]
    assert rows["all calls"] == ["-", "10.0", "10.0*", "failed", "failed", "failed", "failed"]
    assert "\x1b" not in text


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert "é\\u0153" in summary(report_holding("éœ"))


def test_csv_has_a_row_for_each_step_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(to_csv([swept('=1+1,"x"')]))))
    assert [(row["rate"], row["latency_p99_ms"]) for row in rows] == [
        ("100", "10.0"),
        ("200", "20.0"),
        ("400", "40.0"),
    ]
    assert rows[0]["label"] == '\'=1+1,"x"'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_back(tmp_path, encoding):
    (tmp_path / "a.json").write_text(to_json(swept("é")), encoding)
    assert read_report(tmp_path / "a.json") == swept("é")


@pytest.mark.parametrize(
    "content", [b"", b"{}", b"\xff\xfe\xfd", to_json(swept("a")).encode()[:99]]
)
def test_another_file_is_not_taken_for_a_report(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.json is not a report"):
        read_report(tmp_path / "a.json")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_only_that_file(tmp_path):
    with pytest.raises(UnavailableError, match="cannot write /dev/full"):
        Destinations(json=Path("/dev/full"), html=tmp_path / "a.html").save(swept("a"))
    assert (tmp_path / "a.html").read_text("utf-8").endswith("</html>\n")
