"""One thread's decoding loop. Sentences join and leave at every step."""

import logging
import time

from rnnserve.api.errors import DeadlineError, EngineError, OverloadedError
from rnnserve.backends.contract import Arrival, Backend, Rows
from rnnserve.bundle.manifest import Capacity
from rnnserve.compiled import _kernels
from rnnserve.engine.request import Task
from rnnserve.engine.scheduler import Batch, Scheduler
from rnnserve.engine.search import Decoded, DecodedHypothesis, Progress

_log = logging.getLogger(__name__)

# So many failures in a row mean that the back end itself is broken, as after a device fault.
_FAILURES_TO_DIE = 5


class Worker:
    def __init__(self, backend: Backend, scheduler: Scheduler, capacity: Capacity) -> None:
        self.backend = backend
        self._scheduler = scheduler
        self._search = _kernels.Search()
        self._free_slots = list(reversed(range(capacity.slots)))
        self._batch = Batch(capacity)
        self._running: dict[int, Task] = {}  # by slot
        self._streamed: set[int] = set()
        self._failures = 0
        self.steps = 0
        self.rows = 0

    def turn(self) -> None:
        """Advance every running sentence by one token, first waiting for one if there is none."""
        self._drop_unwanted()
        if tasks := self._scheduler.admit(self._batch):
            self._admit(tasks)
        if self._running:
            self._step()

    def fail_all(self, error: Exception) -> None:
        self._fail(list(self._running), error)

    def _drop_unwanted(self) -> None:
        now = time.monotonic()
        late = self._scheduler.overdue(now)
        late += [task.request for task in self._running.values() if task.request.deadline <= now]
        for request in late:
            request.fail(
                DeadlineError("the deadline passed before the translation was done.")
                if request.deadline <= now
                else OverloadedError("the wait passed the limit (--max-wait). Try again later.")
            )
        if unwanted := [slot for slot, task in self._running.items() if task.request.over]:
            self._release(unwanted)

    def _admit(self, tasks: list[Task]) -> None:
        now = time.monotonic()
        arrivals: list[Arrival] = []
        for task in tasks:
            slot = self._free_slots.pop()
            task.started = now
            self._running[slot] = task
            self._search.add(slot, task.settings)
            if task.request.on_progress is not None:
                self._streamed.add(slot)
            source, _, forced, inputs = task.sentence
            arrivals.append(Arrival(slot, source, bool(forced), inputs))
        try:
            verdicts = self.backend.admit(arrivals) or ()
        except Exception as error:
            self._survive(error, [arrival.slot for arrival in arrivals])
            return
        for task, arrival, verdict in zip(tasks, arrivals, verdicts, strict=False):
            if verdict and not task.sentence.forced:
                self._release([arrival.slot])
                times = now - task.request.submitted, time.monotonic() - now
                task.request.complete(task, Decoded([], *times, verdict))

    def _step(self) -> None:
        rows = Rows(**self._search.frontier())
        try:
            finished = self._search.advance(*self.backend.step(rows))
        except Exception as error:
            self._survive(error, list(self._running))
            return
        self._failures = 0
        self.steps += 1
        self.rows += len(rows.slots)
        for slot in self._streamed:
            self._report(slot, slot in finished)
        if finished:
            self._deliver(finished)

    def _report(self, slot: int, done: bool) -> None:
        task = self._running[slot]
        if task.sentence.options.replace_unknown and task.settings.replays and not done:
            return  # its text depends on weights that come only at the end
        tokens, attention = self._search.take_certain(slot)
        if (tokens or done) and task.request.on_progress is not None:
            try:
                task.request.on_progress(Progress(task.index, tokens, attention, done))
            except Exception as error:  # the caller's fault must not reach its neighbours
                task.request.fail(error)

    def _deliver(self, slots: list[int]) -> None:
        now = time.monotonic()
        results = [(self._running[slot], self._search.hypotheses(slot)) for slot in slots]
        self._release(slots)
        for task, hypotheses in results:
            request = task.request
            if hypotheses:
                times = task.started - request.submitted, now - task.started
                request.complete(
                    task, Decoded(list(map(DecodedHypothesis._make, hypotheses)), *times)
                )
            else:
                request.fail(EngineError("the model gave numbers that are not finite."))

    def _survive(self, error: Exception, slots: list[int]) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_DIE:
            raise error
        _log.error("a step failed, with %d sentences in it: %r", len(slots), error)
        self._fail(slots, EngineError(f"the {self.backend.name} back end failed: {error!r}"))

    def _fail(self, slots: list[int], error: Exception) -> None:
        requests = [self._running[slot].request for slot in slots]
        try:
            self._release(slots)
        finally:
            for request in requests:
                request.fail(error)

    def _release(self, slots: list[int]) -> None:
        self.backend.release(slots)
        for slot in slots:
            self._batch.count(self._running.pop(slot), -1)
            self._search.remove(slot)
            self._streamed.discard(slot)
        self._free_slots += slots
        self._scheduler.release(len(slots))
