"""Counts and checks the calls of one step, in constant memory, and sums them up as a `Run`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rnnserve.api.errors import UnavailableError
from rnnserve.loadtest.calls import OK, Call, Content, Reply, Workload
from rnnserve.loadtest.diagnosis import diagnose
from rnnserve.loadtest.distribution import Distribution, Timeline
from rnnserve.loadtest.objectives import LatencyObjective, Objective
from rnnserve.loadtest.report import Mismatch, Run, Verdict, Verification
from rnnserve.loadtest.shapes import Rate, Step

MAX_VERIFIED = 1000  # different requests, since the idle replies are fetched one at a time
_EXAMPLES = 5

_MESSAGE_LENGTH = 300


class Verifier:
    def __init__(self, workload: Workload, idle_replies: Iterable[Reply]) -> None:
        """`idle_replies` answer the workload's first requests, in order."""
        self._workload = workload
        self._idle: dict[int, Content] = {}
        failure = Reply()
        for place, reply in enumerate(idle_replies):
            if reply.status == OK:
                self._idle[place] = reply.content
            else:
                failure = reply
        if not self._idle:
            raise UnavailableError(
                f"--verify has nothing to compare with: every call to the idle server failed "
                f"with {failure.status} ({failure.message})."
            )

    def check(self, call: Call, result: Verification) -> None:
        idle, loaded = self._idle.get(self._workload.place(call.number)), call.reply.content
        if idle is None:
            return
        result.checked += 1
        if idle.matches(loaded):
            return
        result.wrong += 1
        if len(result.examples) < _EXAMPLES:
            result.examples.append(
                Mismatch(
                    source=list(self._workload.request(call.number)),
                    idle=list(idle.texts),
                    loaded=list(loaded.texts),
                    idle_scores=list(idle.scores),
                    loaded_scores=list(loaded.scores),
                )
            )


class Tally:
    def __init__(
        self, step: Step, objectives: Sequence[Objective] = (), verifier: Verifier | None = None
    ) -> None:
        self._step, self._objectives, self._verifier = step, objectives, verifier
        self._verification = Verification()
        self._timeline = Timeline(step)
        self._latency, self._failed, self._lag = Distribution(), Distribution(), Distribution()
        self._queue, self._compute, self._rest = Distribution(), Distribution(), Distribution()
        self._first_token, self._between_tokens = Distribution(), Distribution()
        self._statuses: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self._first_send, self._last_reply = math.inf, -math.inf
        self._good = self._tokens = self._outstanding = self.not_sent = 0
        self._good_latency = _loosest_limit(objectives, first_token=False)
        self._good_first_token = _loosest_limit(objectives, first_token=True)

    def add(self, call: Call) -> None:
        reply, latency = call.reply, call.finished - call.scheduled
        self._first_send = min(self._first_send, call.sent)
        self._last_reply = max(self._last_reply, call.finished)
        self._lag.add(call.sent - call.scheduled)
        self._timeline.add(call)
        if reply.status != OK:
            self._failed.add(latency)
            self._statuses[reply.status] += 1
            self._messages.setdefault(reply.status, reply.message[:_MESSAGE_LENGTH])
            return
        self._latency.add(latency)
        self._outstanding += call.finished > self._step.end
        self._tokens += reply.tokens
        if reply.queue or reply.compute:
            self._queue.add(reply.queue)
            self._compute.add(reply.compute)
            self._rest.add(latency - reply.queue - reply.compute)
        first_token = 0.0
        if reply.chunks_after:
            first_token = call.sent - call.scheduled + reply.chunks_after[0]
            self._first_token.add(first_token)
            for earlier, later in zip(reply.chunks_after, reply.chunks_after[1:], strict=False):
                self._between_tokens.add(later - earlier)
        self._good += latency <= self._good_latency and first_token <= self._good_first_token
        if self._verifier:
            self._verifier.check(call, self._verification)

    def summary(self, client_busy: float = 0.0, interrupted_at: float | None = None) -> Run:
        step, ok, errors = self._step, self._latency.count, self._failed.count
        stopped = step.end if interrupted_at is None else min(step.end, interrupted_at)
        duration = max(0.0, stopped - step.warmup)
        elapsed = self._last_reply - self._first_send if ok + errors else 0.0
        # Work that was finished after the end must not count as done within it.
        span = max(duration, elapsed) or math.inf
        run = Run(
            load=str(step.shape),
            rate=step.shape.per_second if isinstance(step.shape, Rate) else None,
            duration_s=round(duration, 6),
            elapsed_s=round(elapsed, 6),
            sent=ok + errors,
            ok=ok,
            errors=errors,
            not_sent=self.not_sent,
            errors_by_status=dict(self._statuses.most_common()),
            error_messages=self._messages,
            offered_per_s=round((ok + errors + self.not_sent) / (duration or math.inf), 3),
            throughput_per_s=round(ok / span, 3),
            goodput_per_s=round(self._good / span, 3),
            tokens_per_s=round(self._tokens / span, 3),
            latency_ms=self._latency.spread(),
            all_calls_ms=self._latency.spread(errors + self.not_sent),
            failed_ms=self._failed.spread(),
            queue_ms=self._queue.spread(),
            compute_ms=self._compute.spread(),
            rest_ms=self._rest.spread(),
            first_token_ms=self._first_token.spread(),
            between_tokens_ms=self._between_tokens.spread(),
            send_lag_ms=self._lag.spread(),
            latency_growth_ms_per_s=round(1000 * self._timeline.growth(), 3),
            client_busy=round(client_busy, 3),
            interrupted=interrupted_at is not None,
            objectives=[self._judge(objective) for objective in self._objectives],
            verification=self._verification if self._verifier else None,
            percentile_curve=self._latency.curve(),
            timeline=self._timeline.moments(),
            histogram=self._latency.encoded(),
        )
        return diagnose(run, step.shape, self._outstanding, max(0.0, self._last_reply - step.end))

    def _judge(self, objective: Objective) -> Verdict:
        first_token = isinstance(objective, LatencyObjective) and objective.first_token
        times = self._first_token if first_token else self._latency
        return objective.judge(times, self._failed.count + self.not_sent)


def _loosest_limit(objectives: Sequence[Objective], first_token: bool) -> float:
    """With p50=20ms and p99=100ms, a call is good if it took at most 100 ms."""
    limits = [
        objective.limit_ms / 1000
        for objective in objectives
        if isinstance(objective, LatencyObjective) and objective.first_token == first_token
    ]
    return max(limits, default=math.inf)
