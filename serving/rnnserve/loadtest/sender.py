"""Sends one worker's share of a step, on time."""

import asyncio
import itertools
import time
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass

from rnnserve.loadtest.calls import INTERRUPTED, MAX_IN_FLIGHT, Call, Caller, Reply, Workload
from rnnserve.loadtest.shapes import Concurrency, Share, Step

_OVERTIME = 1.0  # seconds after the end of a step in which late calls are still sent
_PATIENCE = 2.0  # seconds that calls in flight are awaited after an interrupt
_BURST = 16  # overdue calls to send before replies get a turn


@dataclass(frozen=True)
class Progress:
    """What happened since the last one."""

    calls: list[Call]
    not_sent: int
    in_flight: int


class Sender:
    def __init__(
        self, caller: Caller, workload: Workload, step: Step, share: Share, start: float
    ) -> None:
        self._caller, self._workload = caller, workload
        self._step, self._share, self._start = step, share, start
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: list[Call] = []
        self._not_sent = 0
        self._in_flight = 0
        self._pacer: asyncio.Task[None] | None = None
        self._interrupted = False

    async def run(self) -> None:
        """Return when every call has been answered or has failed."""
        async with asyncio.TaskGroup() as self._group:
            self._pacer = self._spawn(self._pace())

    def interrupt(self) -> None:
        self._interrupted = True
        if self._pacer:
            self._pacer.cancel()
        asyncio.get_running_loop().call_later(_PATIENCE, self._abandon)

    def progress(self) -> Progress:
        news = Progress(self._calls, self._not_sent, self._in_flight)
        self._calls, self._not_sent = [], 0
        return news

    def _now(self) -> float:
        return time.monotonic() - self._start

    async def _pace(self) -> None:
        await asyncio.sleep(-self._now())
        shape = self._step.shape
        if isinstance(shape, Concurrency):
            numbers = itertools.count(self._share.index, self._share.workers)
            for _ in range(self._share.callers(shape)):
                self._spawn(self._call_in_turn(numbers))
        elif not self._interrupted:
            await self._follow(self._share.schedule(self._step))

    async def _follow(self, schedule: Iterator[tuple[int, float]]) -> None:
        for turn, (number, due) in enumerate(schedule):
            now = self._now()
            if now < due or turn % _BURST == 0:
                await asyncio.sleep(due - now)
            if now > self._step.end + _OVERTIME or self._in_flight >= MAX_IN_FLIGHT:
                self._not_sent += due >= self._step.warmup
            else:
                self._spawn(self._call(number, due))

    async def _call_in_turn(self, numbers: Iterator[int]) -> None:
        while not self._interrupted and (now := self._now()) < self._step.end:
            await self._call(next(numbers), now)
            await asyncio.sleep(0)  # a call that fails at once must not hog the loop

    async def _call(self, number: int, scheduled: float) -> None:
        sent = self._now()
        self._in_flight += 1
        try:
            reply = await self._caller(self._workload.request(number))
        except asyncio.CancelledError:
            # These are the slowest calls, so dropping them would flatter the percentiles.
            reply = Reply(INTERRUPTED, "still unanswered when the test was stopped")
        self._in_flight -= 1
        if scheduled >= self._step.warmup:
            self._calls.append(Call(number, scheduled, sent, self._now(), reply))

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _abandon(self) -> None:
        for task in self._tasks:
            task.cancel()
