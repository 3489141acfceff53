"""A whole load test: connect, fetch the idle replies, run the steps, and build the report."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from msgspec.structs import asdict
from tqdm import tqdm, trange

from rnnserve.loadtest import search
from rnnserve.loadtest.calls import MAX_RATE, OK, Target, Workload
from rnnserve.loadtest.objectives import Objective
from rnnserve.loadtest.pool import Pool
from rnnserve.loadtest.report import Report, Run
from rnnserve.loadtest.sender import Progress
from rnnserve.loadtest.shapes import Concurrency, Rate, Share, Step
from rnnserve.loadtest.tally import MAX_VERIFIED, Tally, Verifier

_PROBE_CALLERS = 64  # enough to fill a batch
_PROBE_SECONDS = 2.0
_FEWEST_CALLS = 10  # in a step of a search

_WINDOW = 1.0  # seconds that the figures look back
_REFRESH = 0.25


@dataclass(frozen=True, kw_only=True)
class Exploration:
    """Many steps, each like the plan's but for its rate."""

    sweep: bool  # walk up to saturation; otherwise search for the highest rate that is sustained
    first_rate: float | None = None  # without one, a short closed loop estimates the capacity
    max_rate: float = MAX_RATE
    target_rate: float | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    workload: Workload
    step: Step
    exploration: Exploration | None = None
    objectives: Sequence[Objective] = ()
    verify: bool = False
    workers: int = 1
    label: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # only for the report to show
    describe: Callable[[], dict[str, str]] = dict  # asks the server what it is


def carry_out(
    plan: Plan, stop: threading.Event | None = None, on_step: Callable[[Run], None] | None = None
) -> Report:
    """Setting `stop` ends the test early, with a report of what was measured by then."""
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    answer, steps = None, []
    with Pool(plan.target, plan.workload, plan.workers, stop or threading.Event()) as pool:
        tested = plan.describe()
        verifier = _verifier(plan, pool) if plan.verify else None

        def at_rate(rate: float) -> Run:
            assert isinstance(plan.step.shape, Rate)
            step = replace(plan.step, shape=replace(plan.step.shape, per_second=rate))
            run = _measure(pool, step, plan.objectives, verifier)
            if on_step:
                on_step(run)
            return run

        if plan.exploration:
            runs = _explore(plan.exploration, plan.step.duration, pool, at_rate)
            answer, shown = search.conclude(runs)
            answer.repeats = search.repeat_deciding_steps(at_rate, runs, answer)
            answer.target_rate = plan.exploration.target_rate
            if answer.target_rate and answer.rate:
                answer.replicas = math.ceil(round(answer.target_rate / answer.rate, 9))
            steps = sorted(runs, key=lambda run: run.rate or 0)
        else:
            shown = _measure(pool, plan.step, plan.objectives, verifier)
    return Report(
        **asdict(shown),
        label=plan.label,
        started=started,
        settings=plan.settings,
        tested=tested,
        answer=answer,
        steps=steps,
    )


def _explore(goal: Exploration, duration: float, pool: Pool, measure: search.Measure) -> list[Run]:
    lowest = min(_FEWEST_CALLS / duration, goal.max_rate)
    if goal.first_rate:
        first, rates = goal.first_rate, search.rates_from(goal.first_rate)
    else:
        probe = _measure(pool, Step(Concurrency(_PROBE_CALLERS), min(duration, _PROBE_SECONDS)))
        if probe.interrupted:
            return [probe]
        capacity = max(probe.throughput_per_s, lowest)
        first, rates = capacity / 2, search.rates_around(capacity)
    if goal.sweep:
        return search.sweep(measure, rates, goal.max_rate)
    return search.search(measure, first, lowest, goal.max_rate)


def _measure(
    pool: Pool, step: Step, objectives: Sequence[Objective] = (), verifier: Verifier | None = None
) -> Run:
    tally = Tally(step, objectives, verifier)
    with LiveView(step) as view:

        def note(progress: Progress, now: float) -> None:
            tally.not_sent += progress.not_sent
            for call in progress.calls:
                tally.add(call)
            view.update(progress, now)

        ending = pool.run(step, note)
    return tally.summary(ending.busy, ending.interrupted_at)


def _verifier(plan: Plan, pool: Pool) -> Verifier:
    count = min(len(plan.workload.requests), MAX_VERIFIED)
    if not plan.exploration and not isinstance(plan.step.shape, Concurrency):
        # A short run reaches only the first few requests.
        schedule = Share().schedule(plan.step)
        count = sum(1 for _ in zip(range(count), schedule, strict=False))
    numbers = trange(count, desc="asking the idle server", unit="call", leave=False, disable=None)
    return Verifier(plan.workload, map(pool.call_once, numbers))


class LiveView:
    """It draws nothing unless standard error is a terminal."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._recent: deque[tuple[float, float]] = deque()  # when it ended, and its latency
        self._errors = 0
        self._drawn = 0.0
        self._bar = tqdm(
            total=step.end,
            bar_format="{percentage:3.0f}%|{bar:12}| {desc}",
            desc=str(step.shape),
            dynamic_ncols=True,
            leave=False,
            disable=None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, progress: Progress, now: float) -> None:
        if self._bar.disable:
            return
        for call in progress.calls:
            if call.reply.status == OK:
                self._recent.append((call.finished, call.finished - call.scheduled))
            else:
                self._errors += 1
        while self._recent and self._recent[0][0] < now - _WINDOW:
            self._recent.popleft()
        if now - self._drawn >= _REFRESH:
            self._drawn = now
            self._bar.n = min(now, self._step.end)
            self._bar.set_description_str(self._describe(now, progress.in_flight))

    def _describe(self, now: float, in_flight: int) -> str:
        measured = now - self._step.warmup
        if measured <= 0:
            return f"warming up, {in_flight:,} in flight"
        parts = [f"{len(self._recent) / min(measured, _WINDOW):,.0f} ok/s"]
        if latencies := sorted(1000 * latency for _, latency in self._recent):
            parts += [f"p{p} {latencies[len(latencies) * p // 100]:,.1f} ms" for p in (50, 99)]
        return "  ".join([*parts, f"{self._errors:,} errors", f"{in_flight:,} in flight"])
