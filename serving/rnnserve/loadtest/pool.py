"""The worker processes: each holds one connection, and carries out the main process's orders.

A worker does nothing but send, so that counting and drawing never delay a call.
"""

import asyncio
import gc
import multiprocessing
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Self

from rnnserve.api.errors import RnnserveError, UnavailableError
from rnnserve.loadtest.calls import Caller, Reply, Target, Workload
from rnnserve.loadtest.sender import Progress, Sender
from rnnserve.loadtest.shapes import Share, Step

_REPORT_EVERY = 0.05  # seconds; small batches fit the pipe and are quick to pickle


_HEAD_START = 0.05  # seconds for an order to reach every worker
_POLL = 0.05


@dataclass(frozen=True)
class RunStep:
    step: Step
    start: float  # time.monotonic(), which all processes of a machine share


@dataclass(frozen=True)
class CallOnce:
    number: int


class Interrupt:
    pass


@dataclass(frozen=True)
class Done:
    busy: float = 0.0  # the share of the time that the sending thread spent on a core


def work(pipe: Connection, share: Share) -> None:
    # The main process decides how a test ends, and a worker goes when its pipe closes.
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, signal.SIG_IGN)
    try:
        target, workload = pipe.recv()
        # select() sleeps to the microsecond. epoll, also under uvloop, rounds up to a
        # millisecond, which would be added to every latency.
        loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
        try:
            loop.run_until_complete(_Worker(pipe, share, workload).obey(target))
        except RnnserveError as error:
            pipe.send(error)
    except (EOFError, ConnectionError):
        pass
    os._exit(0)


class _Worker:
    def __init__(self, pipe: Connection, share: Share, workload: Workload) -> None:
        self._pipe, self._share, self._workload = pipe, share, workload
        self._orders: asyncio.Queue[RunStep | CallOnce] = asyncio.Queue()
        self._sender: Sender | None = None
        self._interrupted = False

    async def obey(self, target: Target) -> None:
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._receive)
        probe = min(self._workload.requests, key=lambda request: sum(map(len, request)))
        async with target.connect(probe) as caller:
            gc.freeze()  # a full collection of all that was imported would pause the sending
            self._pipe.send(Done())
            while True:
                order = await self._orders.get()
                if isinstance(order, CallOnce):
                    self._pipe.send(await caller(self._workload.request(order.number)))
                else:
                    await self._run(caller, order)

    def _receive(self) -> None:
        try:
            order = self._pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        if not isinstance(order, Interrupt):
            self._orders.put_nowait(order)
            return
        self._interrupted = True
        if self._sender:
            self._sender.interrupt()

    async def _run(self, caller: Caller, order: RunStep) -> None:
        self._sender = Sender(caller, self._workload, order.step, self._share, order.start)
        if self._interrupted:  # it overtook this order
            self._sender.interrupt()
        began, used = time.monotonic(), time.thread_time()
        sending = asyncio.create_task(self._sender.run())
        while not sending.done():
            await asyncio.wait([sending], timeout=_REPORT_EVERY)
            self._pipe.send(self._sender.progress())
        sending.result()
        self._sender = None
        self._pipe.send(Done((time.thread_time() - used) / (time.monotonic() - began)))


@dataclass
class Ending:
    busy: float = 0.0  # of the busiest worker
    interrupted_at: float | None = None


class Pool:
    """Setting `stop` ends a step early. Between steps it raises KeyboardInterrupt."""

    def __init__(
        self, target: Target, workload: Workload, workers: int, stop: threading.Event
    ) -> None:
        self._target, self._workload, self._workers, self._stop = target, workload, workers, stop
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def __enter__(self) -> Self:
        try:
            for index in range(self._workers):
                self._start(Share(index, self._workers))
            for pipe in self._pipes:
                _send(pipe, (self._target, self._workload))
            for pipe in self._pipes:
                self._await(pipe)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def call_once(self, number: int) -> Reply:
        _send(self._pipes[0], CallOnce(number))
        reply = self._await(self._pipes[0])
        assert isinstance(reply, Reply)
        return reply

    def run(self, step: Step, on_progress: Callable[[Progress, float], None]) -> Ending:
        """`on_progress` also gets the time in the step. Its `in_flight` covers all workers."""
        start = time.monotonic() + _HEAD_START
        for pipe in self._pipes:
            _send(pipe, RunStep(step, start))
        in_flight = dict.fromkeys(self._pipes, 0)
        ending = Ending()
        while in_flight:
            ready = wait(list(in_flight), _POLL)
            for pipe in [pipe for pipe in in_flight if pipe in ready]:
                message = _receive(pipe)
                if isinstance(message, Progress):
                    in_flight[pipe] = message.in_flight
                    news = Progress(message.calls, message.not_sent, sum(in_flight.values()))
                    on_progress(news, time.monotonic() - start)
                elif isinstance(message, Done):
                    ending.busy = max(ending.busy, message.busy)
                    del in_flight[pipe]
            if ready and self._stop.is_set() and ending.interrupted_at is None:
                ending.interrupted_at = time.monotonic() - start
                for pipe in in_flight:
                    _send(pipe, Interrupt())
        return ending

    def _start(self, share: Share) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(theirs, share), name="rnnserve-load")
        with _deaf_to_interrupts():
            process.start()
        theirs.close()
        self._pipes.append(ours)
        self._processes.append(process)

    def _await(self, pipe: Connection) -> object:
        while not self._stop.is_set():
            if pipe.poll(_POLL):
                return _receive(pipe)
        raise KeyboardInterrupt


def _send(pipe: Connection, message: object) -> None:
    try:
        pipe.send(message)
    except ConnectionError:
        raise _worker_died() from None


def _receive(pipe: Connection) -> object:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise _worker_died() from None
    if isinstance(message, RnnserveError):
        raise message
    return message


def _worker_died() -> UnavailableError:
    return UnavailableError("a worker process died. If memory ran out, lower the load.")


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """A new process inherits this, so Ctrl-C cannot catch it while it still imports."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
