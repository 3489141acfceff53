import itertools

import pytest

from rnnserve.loadtest.charts import latency_against_throughput
from rnnserve.loadtest.page import to_html
from rnnserve.loadtest.search import (
    conclude,
    rates_around,
    rates_from,
    repeat_deciding_steps,
    search,
    sweep,
)
from rnnserve.loadtest.wording import summary
from tests.serving.loadtest.made_up_runs import report_of, run_of


def server(limit, slo="p99=100ms", **beyond):
    """It answers in 10 ms up to the limit, and as `beyond` says past it."""
    beyond = {"latencies": [0.5] * 30, **beyond}
    return lambda rate: run_of(
        rate=rate, slo=slo, **({"latencies": [0.01] * 30} if rate <= limit else beyond)
    )


@pytest.mark.parametrize("first", [3, 400, 9000])
def test_a_search_ends_within_five_percent_of_the_limit(first):
    runs = search(server(437), first, lowest=1, highest=100_000)
    answer, shown = conclude(runs)
    assert 437 / 1.05 <= answer.rate <= 437
    assert (answer.limited_by, shown.rate) == ("server", answer.rate)
    assert len(runs) <= 14


def test_an_objective_out_of_reach_gives_no_rate():
    runs = search(server(0), 500, lowest=2, highest=100_000)
    assert [run.rate for run in runs] == [500, 125, 31.2, 7.8, 2]
    assert conclude(runs)[0].rate is None


def test_a_loose_objective_does_not_pass_a_growing_backlog():
    backlog = [0.01 * number for number in range(1, 31)]
    answer, _ = conclude(search(server(100, "p99=10s", latencies=backlog), 50, 1, 100_000))
    assert answer.rate == 100


def test_no_step_is_above_the_highest_rate():
    for runs in (search(server(1e9), 100, 1, 333), sweep(server(1e9), rates_from(100), 333)):
        answer, _ = conclude(runs)
        assert max(run.rate for run in runs) == answer.rate == 333
        assert answer.limited_by == "max-rate"


def test_a_sweep_goes_past_a_missed_objective_and_stops_at_saturation():
    def measure(rate):
        latency = 0.01 if rate <= 60 else 0.2 if rate <= 200 else None
        return run_of([latency] * 30, rate, "p99=100ms")

    runs = sweep(measure, rates_around(100), 100_000)
    assert [run.rate for run in runs] == [10, 25, 40, 55, 70, 80, 90, 100, 110, 154, 216]
    assert conclude(runs)[0].rate == 55


def test_the_answer_says_when_the_client_gave_out_first():
    measure = server(100, lag=0.4)
    for runs in (search(measure, 50, 1, 100_000), sweep(measure, rates_from(50), 100_000)):
        assert conclude(runs)[0].limited_by == "client"


def test_an_interrupted_step_ends_the_search_and_is_not_the_answer():
    steps = itertools.count()
    runs = search(
        lambda rate: run_of([0.01] * 30, rate, interrupted_at=0.1 if next(steps) == 2 else None),
        first=10,
        lowest=1,
        highest=100_000,
    )
    answer, _ = conclude(runs)
    assert (len(runs), answer.rate, answer.limited_by) == (3, 20, "interrupt")


def test_a_repeat_shows_up_an_answer_that_rests_on_one_noisy_step():
    steady, calls = server(900), itertools.count()

    def noisy(rate):
        return run_of([None] * 30, rate) if next(calls) == 2 else steady(rate)

    for measure, agreements in ((steady, [True, True]), (noisy, [True, False])):
        runs = sweep(measure, rates_from(100), 2000)
        answer, shown = conclude(runs)
        answer.repeats = repeat_deciding_steps(measure, runs, answer)
        assert [repeat.agrees for repeat in answer.repeats] == agreements
        report = report_of(shown, answer=answer, steps=runs)
        for text in (summary(report), to_html([report])):
            assert ("196 calls/s failed, and then passed" in text) == (measure is noisy)


def test_the_charts_draw_the_objectives_own_percentile_and_limit():
    runs = sweep(server(150, "p97.5=80ms"), rates_from(100), 300)
    chart = latency_against_throughput([report_of(runs[0], steps=runs)])
    assert "run: p97.5" in chart and "objective p97.5=80ms" in chart and "p99" not in chart
