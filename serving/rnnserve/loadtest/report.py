"""What a load test found. These classes are the JSON report, field for field."""

from typing import Literal

from msgspec import Struct

PERCENTILES = {"p50": 50.0, "p90": 90.0, "p95": 95.0, "p99": 99.0, "p99.9": 99.9}


class Spread(Struct, kw_only=True, rename={"p999": "p99.9"}):
    """Milliseconds. A figure is None if there is no sample, or if it falls on a failed call."""

    count: int = 0
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    p999: float | None = None
    max: float | None = None
    too_few_samples: list[str] = []  # the percentiles that rest on too few

    def figure(self, name: str) -> float | None:
        value: float | None = getattr(self, name.replace(".", ""))
        return value


class Moment(Struct, kw_only=True):
    """A slice of the timeline. Latencies are those of the calls that were due in it."""

    time_s: float
    sent_per_s: float
    ok_per_s: float
    errors_per_s: float
    p50_ms: float | None
    p99_ms: float | None


class Verdict(Struct, kw_only=True):
    objective: str
    measured: float | None  # in the objective's unit; None if it falls on a failed call
    unit: Literal["ms", "%"]
    met: bool
    too_few_samples: bool = False


class Mismatch(Struct, kw_only=True):
    source: list[str]
    idle: list[str]
    loaded: list[str]
    idle_scores: list[float]
    loaded_scores: list[float]


class Verification(Struct, kw_only=True):
    checked: int = 0
    wrong: int = 0
    examples: list[Mismatch] = []


class Run(Struct, kw_only=True):
    """One step of load."""

    load: str
    rate: float | None  # that was asked for, in calls a second
    duration_s: float
    elapsed_s: float  # from the first send to the last reply
    sent: int
    ok: int
    errors: int
    not_sent: int  # due, but beyond what the client could send
    errors_by_status: dict[str, int]
    error_messages: dict[str, str]  # the first of each status
    offered_per_s: float
    throughput_per_s: float
    goodput_per_s: float
    tokens_per_s: float

    latency_ms: Spread  # of successful calls, from the scheduled send
    all_calls_ms: Spread  # with failed and unsent calls ranked last
    failed_ms: Spread  # how long a failure took
    queue_ms: Spread
    compute_ms: Spread
    rest_ms: Spread
    first_token_ms: Spread
    between_tokens_ms: Spread
    send_lag_ms: Spread

    latency_growth_ms_per_s: float
    client_busy: float
    client_limited: bool = False  # the figures say more about the client than about the server
    saturated: bool = False
    interrupted: bool
    objectives: list[Verdict]
    verification: Verification | None
    warnings: list[str] = []

    percentile_curve: list[tuple[float, float]]  # percentile and milliseconds
    timeline: list[Moment]
    histogram: str  # latency in microseconds, in HdrHistogram's compressed form

    @property
    def meets_objectives(self) -> bool:
        return all(verdict.met for verdict in self.objectives)

    @property
    def sustained(self) -> bool:
        """The server kept up with this load, and within the objectives."""
        return self.meets_objectives and not self.saturated and not self.interrupted


class Repeat(Struct, kw_only=True):
    """A second run of a step that decided the answer."""

    rate: float
    sustained: bool
    agrees: bool


class Answer(Struct, kw_only=True):
    """The outcome of a sweep or a search."""

    rate: float | None  # the highest that was sustained
    limited_by: Literal["server", "client", "max-rate", "interrupt"]
    repeats: list[Repeat] = []
    target_rate: float | None = None
    replicas: int | None = None  # that the target rate needs, with none to spare


class Report(Run, kw_only=True):
    """After a sweep or a search, the fields of `Run` are those of the answer's step."""

    format: Literal[1] = 1
    label: str
    started: str  # ISO 8601
    settings: dict[str, str]
    tested: dict[str, str] = {}  # what the server says of itself
    answer: Answer | None = None
    steps: list[Run] = []  # by rate; empty for a single run

    @property
    def runs(self) -> list[Run]:
        return self.steps or [self]

    @property
    def problem(self) -> str | None:
        """Why the test failed, if it did."""
        if any(run.verification and run.verification.wrong for run in self.runs):
            return "replies under load differ from those of the idle server."
        if not self.sent:
            return "no call began after the warm-up. Raise --duration."
        if not self.ok:
            return f"no call succeeded: {', '.join(self.errors_by_status)}."
        if self.answer:
            return None if self.answer.rate else "not even the lowest rate was sustained."
        missed = [verdict.objective for verdict in self.objectives if not verdict.met]
        return f"missed {', '.join(missed)}." if missed else None
