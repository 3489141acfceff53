"""What a sentence costs in work and memory, and what a server allows a call of both."""

import math
import threading
import time
from typing import NamedTuple

from rnnserve.api.errors import InputError, OverloadedError
from rnnserve.compiled import _kernels
from rnnserve.engine.search import Sentence

MEGABYTE = 1 << 20

# Attending to this many source tokens takes about as long as the rest of a row's step.
_TOKENS_PER_ROW = 128
# Reading a sentence's keys from memory counts as this many more rows attending to them.
_ROWS_PER_READ = 4

# Bytes, with the Python objects and the message that a reply is made of.
_NODE = 80  # of the search's tree, with room for it to grow
_TOKEN = 100
_ALIGNMENT = 400
_WEIGHT_KEPT = 4
_WEIGHT_REPLIED = 40
_COPIES_OF_WEIGHTS = 3  # as they leave the search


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
    per_step, kept, replied = rows * _NODE, _TOKEN, _TOKEN
    if options.attention or options.alignments or options.replace_unknown:
        weights = length * _WEIGHT_KEPT
        per_step += (options.n_best if settings.replays else rows) * weights * _COPIES_OF_WEIGHTS
        kept += weights
        replied += options.alignments * _ALIGNMENT + options.attention * length * _WEIGHT_REPLIED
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
