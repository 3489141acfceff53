"""The queue of requests, and which waiting sentences start next. It holds no tensors."""

import contextlib
import heapq
import itertools
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import NamedTuple

from rnnserve.api.errors import OverloadedError, UnavailableError
from rnnserve.compiled import _kernels
from rnnserve.engine.search import Decoded, OnProgress, Sentence

# Source tokens encoded in one turn of a loop, so that arrivals do not stall running sentences.
ENCODER_BUDGET = 512


class Request:
    """Its future stays pending until the end, so that `cancel` works at any time."""

    def __init__(
        self, deadline: float | None = None, on_progress: OnProgress | None = None
    ) -> None:
        self.future: Future[list[Decoded]] = Future()
        self.deadline = math.inf if deadline is None else deadline
        self.over = False  # the future is done; cheaper to read than its state
        self.on_progress = on_progress
        self.submitted = time.monotonic()
        self.waiting: deque[Task] = deque()
        self._size = 0
        self._results: dict[int, Decoded] = {}

    def add(self, sentence: Sentence, settings: _kernels.SearchSettings) -> None:
        self.waiting.append(Task(self, self._size, sentence, settings, settings.rows))
        self._size += 1

    def complete(self, index: int, decoded: Decoded) -> None:
        self._results[index] = decoded
        if len(self._results) == self._size:
            with contextlib.suppress(InvalidStateError):
                self.future.set_result([self._results[i] for i in range(self._size)])

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(slots=True, eq=False)
class Task:
    """One sentence of a request."""

    request: Request
    index: int
    sentence: Sentence
    settings: _kernels.SearchSettings
    rows: int  # the most that it takes in a step
    started: float = 0.0


class WorkerState(NamedTuple):
    free_slots: int
    free_rows: int
    running: int  # sentences


class Scheduler:
    """Requests take turns, a sentence each, so a large one cannot starve small ones."""

    def __init__(self, max_queue: int, workers: int = 1) -> None:
        self._max_queue, self._workers = max_queue, workers
        self._lock = threading.Lock()
        self._arrived = threading.Condition(self._lock)
        self._drained = threading.Condition(self._lock)
        self._turns: dict[Request, None] = {}  # those with waiting sentences, in order
        self._deadlines: list[tuple[float, int, Request]] = []
        self._numbers = itertools.count()
        self.waiting = 0
        self.running = 0
        self.closed = False

    def add(self, request: Request, wait: bool = False) -> None:
        count = len(request.waiting)
        with self._lock:
            # An empty queue takes any request, or one larger than the queue could never run.
            while self.waiting and self.waiting + count > self._max_queue and not self.closed:
                if not wait:
                    raise OverloadedError(
                        f"the queue is full at {self._max_queue} sentences. Try again shortly."
                    )
                self._drained.wait()
            if self.closed:
                raise UnavailableError("the translator has stopped. Open a new one.")
            self._turns[request] = None
            self.waiting += count
            if request.deadline < math.inf:
                heapq.heappush(self._deadlines, (request.deadline, next(self._numbers), request))
            self._arrived.notify(count)

    def admit(self, worker: WorkerState) -> list[Task]:
        """The sentences that a worker should start now. An idle worker waits for some."""
        if worker.running and not self.waiting:
            return []
        with self._lock:
            while not (worker.running or self.waiting or self.closed):
                self._deadlines.clear()
                self._arrived.wait()
            share = -(-(self.waiting + self.running) // self._workers) - worker.running
            tasks = self._take(min(worker.free_slots, share), worker.free_rows)
            if tasks:
                self._drained.notify_all()
            if self.waiting:
                self._arrived.notify()
            return tasks

    def release(self, count: int) -> None:
        with self._lock:
            self.running -= count

    def withdraw(self, request: Request) -> None:
        """Forgets the request's waiting sentences. Workers drop its running ones."""
        request.over = True
        if not request.waiting:
            return
        with self._lock:
            self._turns.pop(request, None)
            self.waiting -= len(request.waiting)
            request.waiting.clear()
            self._drained.notify_all()

    def overdue(self, now: float) -> list[Request]:
        """The requests with waiting sentences whose deadline has passed."""
        if not self._deadlines:
            return []
        late: list[Request] = []
        with self._lock:
            heap = self._deadlines
            while heap and heap[0][0] <= now:
                late.append(heapq.heappop(heap)[2])
            # Started requests would otherwise be kept until their deadlines, which may be far off.
            if len(heap) > 2 * len(self._turns) + 64:
                heap[:] = sorted(entry for entry in heap if entry[2].waiting)
            return [request for request in late if request.waiting]

    def close(self) -> list[Request]:
        """Wakes every thread, and returns the requests that were still waiting."""
        with self._lock:
            self.closed = True
            self._arrived.notify_all()
            self._drained.notify_all()
            return list(self._turns)

    def _take(self, slots: int, rows: int) -> list[Task]:
        tasks: list[Task] = []
        tokens = 0
        while self._turns and len(tasks) < slots:
            request = next(iter(self._turns))
            task = request.waiting[0]
            tokens += len(task.sentence.source)
            rows -= task.rows
            # Nothing overtakes a sentence that does not fit yet, so a wide beam gets its turn.
            if rows < 0 or (tasks and tokens > ENCODER_BUDGET):
                break
            tasks.append(request.waiting.popleft())
            del self._turns[request]
            if request.waiting:
                self._turns[request] = None
        self.waiting -= len(tasks)
        self.running += len(tasks)
        return tasks
