"""From the command line's flags to a plan. Every conflict is refused before a call is sent."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from rnnserve.api.errors import InputError
from rnnserve.api.options import Options
from rnnserve.loadtest.calls import MAX_RATE, Workload
from rnnserve.loadtest.grpc_target import GrpcTarget
from rnnserve.loadtest.inputs import read_texts, read_trace, sample_texts, shuffled
from rnnserve.loadtest.objectives import LatencyObjective, Objective, parse_objectives
from rnnserve.loadtest.plan import Exploration, Plan
from rnnserve.loadtest.shapes import Concurrency, Rate, Replay, Step

_DEFAULT_RATE, _DEFAULT_DURATION = 50.0, 10.0
_EXCLUSIVE = (
    ("rate", "concurrency", "trace"),
    ("arrivals", "concurrency", "trace"),
    ("sweep", "concurrency", "trace"),
    ("stream", "texts_per_call"),
)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """None or False for a flag that was not given."""

    rate: float | None
    arrivals: str | None
    concurrency: int | None
    trace: Path | None
    speed: float | None
    duration: float | None
    warmup: float | None
    input: Path | None
    encoding: str | None
    texts_per_call: int | None
    stream: bool
    sweep: bool
    slo: tuple[str, ...]
    max_rate: float | None
    target_rate: float | None
    verify: bool
    workers: int | None

    def __post_init__(self) -> None:
        for names in _EXCLUSIVE:
            if len(given := [_flag(name) for name in names if getattr(self, name)]) > 1:
                raise InputError(f"{given[0]} and {given[1]} do not go together. Leave one out.")
        if self.speed and not self.trace:
            raise InputError("--speed applies to a trace only. Give --trace, or set --rate.")
        for name in ("max_rate", "target_rate"):
            if getattr(self, name) and not self._explores:
                raise InputError(
                    f"{_flag(name)} applies only to --sweep, or to --slo without a load."
                )

    @property
    def _explores(self) -> bool:
        return self.sweep or bool(self.slo and not (self.rate or self.concurrency or self.trace))

    def plan(self, target: GrpcTarget, label: str) -> Plan:
        seed = target.options.seed or 0
        if self.verify and target.options.temperature and target.options.seed is None:
            raise InputError("samples differ from call to call, so --verify needs a --seed.")
        objectives = self._objectives()
        step, workload = self._replay(self.trace, seed) if self.trace else self._generated(seed)
        exploration = Exploration(
            sweep=self.sweep,
            first_rate=self.rate,
            max_rate=self.max_rate or MAX_RATE,
            target_rate=self.target_rate,
        )
        return Plan(
            target=dataclasses.replace(target, stream=self.stream),
            workload=workload,
            step=step,
            exploration=exploration if self._explores else None,
            objectives=objectives,
            verify=self.verify,
            workers=self.workers or 1,
            label=_valid_unicode(label),
            settings=self._settings(target),
            describe=target.describe,
        )

    def _objectives(self) -> list[Objective]:
        objectives = [objective for text in self.slo for objective in parse_objectives(text)]
        for objective in objectives:
            if isinstance(objective, LatencyObjective) and objective.first_token > self.stream:
                raise InputError(f"the objective {objective} is about streams. Add --stream.")
        return objectives

    def _generated(self, seed: int) -> tuple[Step, Workload]:
        rate = Rate(self.rate or _DEFAULT_RATE, self.arrivals != "constant", seed)
        shape = Concurrency(self.concurrency) if self.concurrency else rate
        step = Step(shape, self.duration or _DEFAULT_DURATION, self.warmup or 0)
        return step, self._workload(seed)

    def _replay(self, path: Path, seed: int) -> tuple[Step, Workload]:
        trace, warmup = read_trace(path, self.encoding), self.warmup or 0
        times = tuple(time / (self.speed or 1) for time in trace.times)
        if times[-1] < warmup:
            raise InputError(f"{path} lasts {times[-1]:g} s, all of it warm-up. Lower --warmup.")
        # The last call gets a gap of the usual length after it, like every other.
        length = times[-1] + (times[-1] / max(1, len(times) - 1) or 1) - warmup
        step = Step(Replay(times), min(length, self.duration or math.inf), warmup)
        if not trace.texts:
            return step, self._workload(seed)
        if self.input or self.texts_per_call:
            raise InputError(f"{path} has its own texts. Leave out --input and --texts-per-call.")
        return step, Workload([(text,) for text in trace.texts])

    def _workload(self, seed: int) -> Workload:
        texts = read_texts(self.input, self.encoding) if self.input else sample_texts()
        return shuffled(texts, seed, self.texts_per_call or 1)

    def _settings(self, target: GrpcTarget) -> dict[str, str]:
        """What it takes to repeat the test. A report gets shared, so it holds no key."""
        usual = dataclasses.asdict(Options())
        chosen = {k: v for k, v in dataclasses.asdict(target.options).items() if v != usual[k]}
        settings = {
            "address": target.address,
            "model": target.connection.model,
            "timeout": target.connection.timeout,
            "tls": target.connection.encrypted,
            **dataclasses.asdict(self),
            "slo": ",".join(self.slo),
        }
        given = {name: value for name, value in settings.items() if value} | chosen
        return {name: _valid_unicode(str(value)) for name, value in given.items()}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _valid_unicode(argument: str) -> str:
    """A file's name may hold any bytes, and JSON may not."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")
