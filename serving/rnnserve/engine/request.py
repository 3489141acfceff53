"""A caller's sentences in the engine: what they cost, and what a server allows them."""

import contextlib
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import NamedTuple

from rnnserve.api.errors import InputError, OverloadedError, RnnserveError
from rnnserve.compiled import _kernels
from rnnserve.engine.search import Decoded, OnProgress, Sentence

MEGABYTE = 1 << 20

# Attending to this many source tokens takes about as long as the rest of a row's step.
_TOKENS_PER_ROW = 128
# Reading a sentence's keys from memory counts as this many more rows attending to them.
_ROWS_PER_READ = 4

# Bytes, with the Python objects and the message that a reply is made of.
_NODE = 80  # of the search's tree, with room for it to grow
_TOKEN_KEPT = 72
_TOKEN_REPLIED = 32
_ALIGNMENT = 400
_ATTENTION_ROW = 500  # beside its weights
_WEIGHT_KEPT = 4
_WEIGHT_REPLIED = 28
_COPIES_OF_WEIGHTS = 3  # as they leave the search

# A few ordinary sentences. Past either figure a request is large, and leaves room for small ones.
_SMALL_WORK, _SMALL_BYTES = 4096, 2 * MEGABYTE
# What one request may have under way on a worker: a full batch of ordinary sentences, and more.
REQUEST_WORK, REQUEST_BYTES = 80_000, 32 * MEGABYTE


class Cost(NamedTuple):
    load: float  # the time of one step, in rows of a short sentence
    work: float  # that, over all the steps expected
    search_bytes: int  # while it runs, if it goes on to its length limit
    tokens: int  # expected, over all the hypotheses returned
    kept_bytes: int  # for each of them, until the request ends
    reply_bytes: int  # for each of them, while the reply is made


def cost_of(sentence: Sentence, settings: _kernels.SearchSettings) -> Cost:
    options, length = sentence.options, len(sentence.source)
    rows, longest = settings.rows, settings.max_length
    steps = min(longest, max(settings.min_length, len(sentence.forced), 3 * length + 20))
    if options.temperature > 1:  # the end token may be as unlikely as any other
        steps = longest
    load = rows + length * (rows + _ROWS_PER_READ) / _TOKENS_PER_ROW
    per_step, kept, replied = rows * _NODE, _TOKEN_KEPT, _TOKEN_REPLIED
    if options.attention or options.alignments or options.replace_unknown:
        weights = length * _WEIGHT_KEPT
        per_step += (options.n_best if settings.replays else rows) * weights * _COPIES_OF_WEIGHTS
        kept += weights
        replied += options.alignments * _ALIGNMENT
        replied += options.attention * (_ATTENTION_ROW + length * _WEIGHT_REPLIED)
    if options.coverage_penalty:
        per_step += rows * length * 16 // longest
    # Work is rounded up, to be fair to others. Memory is not, since it decides refusals.
    said = min(steps, max(settings.min_length, len(sentence.forced), length))
    return Cost(load, load * steps, per_step * longest, said * options.n_best, kept, replied)


class Budget:
    """The memory that a server's calls share."""

    # Small calls may go an eighth past the limit, so that a large one never shuts them out.
    _SMALL = MEGABYTE

    def __init__(self, megabytes: int) -> None:
        self._limit = megabytes * MEGABYTE
        self._lock = threading.Lock()
        self.used = 0

    def resize(self, old: int, new: int) -> None:
        if new > self._limit:
            raise InputError(
                f"the request needs about {math.ceil(new / MEGABYTE):,} MB, past the server's "
                f"limit of {self._limit // MEGABYTE:,} MB (--max-memory). Send less text at a "
                "time, or lower n_best, min_length or max_length."
            )
        limit = self._limit + (self._limit // 8 if new <= self._SMALL else 0)
        with self._lock:
            if new > old and self.used + new - old > limit:
                raise OverloadedError(
                    "other requests hold the memory that this one needs (--max-memory). "
                    "Try again later."
                )
            self.used += new - old


class Allowance:
    """One call's share of the budget, and the time by which it must have left the queue."""

    reply_bytes = 0  # expected, and in the end known

    def __init__(self, budget: Budget, max_wait: float) -> None:
        self.start_by = time.monotonic() + max_wait if max_wait else math.inf
        self._budget = budget
        self._lock = threading.Lock()
        self._held = 0
        self._is_released = False

    def hold(self, size: int) -> None:
        """Raises InputError if it can never fit, and OverloadedError if it cannot now."""
        with self._lock:
            if size > self._held and not self._is_released:
                self._budget.resize(self._held, size)
                self._held = size

    def release(self) -> None:
        with self._lock:
            self._budget.resize(self._held, 0)
            self._held, self._is_released = 0, True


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
        self.is_large = False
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
    def is_complete(self) -> bool:
        return len(self._results) == self._size

    @property
    def has_started(self) -> bool:
        return len(self.waiting) < self._size

    def add(self, sentence: Sentence, settings: _kernels.SearchSettings, cost: Cost) -> None:
        self.waiting.append(Task(self, self._size, sentence, settings, settings.rows, cost))
        self._size += 1
        self._work += cost.work
        self._search_bytes += cost.search_bytes
        self._search_peak = max(self._search_peak, cost.search_bytes)
        self._count_tokens(cost, cost.tokens)
        self.is_large = self._work > _SMALL_WORK or self._search_bytes > _SMALL_BYTES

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
        if self.is_complete:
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
