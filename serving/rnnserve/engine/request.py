"""A caller's sentences on their way through the engine, and the memory held for them."""

import contextlib
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from rnnserve.api.errors import RnnserveError
from rnnserve.compiled import _kernels
from rnnserve.engine.cost import MEGABYTE, Allowance, Cost, cost_of
from rnnserve.engine.search import Decoded, OnProgress, Sentence

# A few ordinary sentences. Past either figure a request is large, and leaves room for small ones.
_SMALL_WORK, _SMALL_BYTES = 4096, 2 * MEGABYTE
# What one request may have under way on a worker: a full batch of ordinary sentences, and more.
REQUEST_WORK, REQUEST_BYTES = 80_000, 32 * MEGABYTE


class Request:
    """Its future stays pending until the end, so that `cancel` works at any time."""

    def __init__(
        self,
        deadline: float | None = None,
        on_progress: OnProgress | None = None,
        allowance: Allowance | None = None,
    ) -> None:
        self.future: Future[list[Decoded]] = Future()
        self.deadline = math.inf if deadline is None else deadline
        self.start_by = allowance.start_by if allowance else math.inf
        self.over = False  # the future is done; cheaper to read than its state
        self.on_progress = on_progress
        self.submitted = time.monotonic()
        self.waiting: deque[Task] = deque()
        self._allowance = allowance
        self._size = 0
        self._results: dict[int, Decoded] = {}
        self._work = 0.0
        self._search_bytes = self._kept_bytes = self._reply_bytes = 0
        self._search_peak = 0  # of the sentences that run at once
        self._lock = threading.Lock()

    @property
    def is_large(self) -> bool:
        return self._work > _SMALL_WORK or self._search_bytes > _SMALL_BYTES

    @property
    def has_started(self) -> bool:
        return len(self.waiting) < self._size

    def add(self, sentence: Sentence, settings: _kernels.SearchSettings) -> None:
        cost = cost_of(sentence, settings)
        self.waiting.append(Task(self, self._size, sentence, settings, settings.rows, cost))
        self._size += 1
        self._work += cost.work
        self._search_bytes += cost.search_bytes
        self._search_peak = max(self._search_peak, cost.search_bytes)
        self._count_tokens(cost, cost.tokens)

    def reserve(self, workers: int) -> None:
        """Holds the memory that all of the sentences are expected to need."""
        under_way = workers * max(self._search_peak, REQUEST_BYTES)
        self._search_peak = min(self._search_bytes, under_way)
        self._hold()

    def complete(self, task: "Task", decoded: Decoded) -> None:
        if self._allowance:
            tokens = sum([len(hypothesis.tokens) for hypothesis in decoded.hypotheses])
            try:
                with self._lock:
                    self._count_tokens(task.cost, tokens - task.cost.tokens)
                    self._hold()
            except RnnserveError as error:  # the output is far longer than expected
                self.fail(error)
        self._results[task.index] = decoded
        if len(self._results) == self._size:
            with contextlib.suppress(InvalidStateError):
                self.future.set_result([self._results[i] for i in range(self._size)])

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _count_tokens(self, cost: Cost, tokens: int) -> None:
        self._kept_bytes += tokens * cost.kept_bytes
        self._reply_bytes += tokens * cost.reply_bytes

    def _hold(self) -> None:
        if self._allowance:
            self._allowance.reply_bytes = self._reply_bytes
            self._allowance.hold(self._kept_bytes + max(self._search_peak, self._reply_bytes))


@dataclass(slots=True, eq=False)
class Task:
    """One sentence of a request."""

    request: Request
    index: int
    sentence: Sentence
    settings: _kernels.SearchSettings
    rows: int  # the most that it takes in a step
    cost: Cost
    started: float = 0.0
