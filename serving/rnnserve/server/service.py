"""The one service layer. Transports parse and reply; all that lies between is here."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.metadata import version as package_version
from typing import Any, TypeVar

from rnnserve.api.errors import EngineError, OverloadedError, RnnserveError, UnavailableError
from rnnserve.api.options import Options
from rnnserve.api.results import Score, ServerInfo, Translation
from rnnserve.backends.native.executor import describe_cpu
from rnnserve.engine.request import Allowance, Budget
from rnnserve.server.access import ApiKeys
from rnnserve.server.logs import log, log_fault
from rnnserve.server.models import Models, Version
from rnnserve.server.settings import ServerSettings
from rnnserve.server.statuses import status_of
from rnnserve.translate.jobs import Job

# A client's deadline passes a little before the server's copy of it, and then it cancels.
_CLOCK_SLACK = 0.02

_T = TypeVar("_T")
_Job = TypeVar("_Job", bound=Job[Any])

# Up to this much text, tokenising on the event loop costs less than the trip to a thread.
_SMALL_TEXTS, _SMALL_CHARACTERS = 32, 2000
_CHARACTERS_IN_A_SENTENCE = 100
_SMALL_REPLY_BYTES = 32 << 10  # a millisecond or two of work


class Call:
    """A context manager. The service fills it in, and metrics, logs and traces read it."""

    model = ""  # set only to the name of a model that exists, so it is safe as a label
    version: Version | None = None
    texts: Sequence[str] = ()  # set once the engine has accepted them
    translations: Sequence[Translation] = ()
    code = "OK"
    seconds = 0.0

    def __init__(
        self,
        method: str,
        headers: Mapping[str, str],
        timeout: float | None,
        allowance: Allowance,
        on_end: Callable[["Call", BaseException | None], None],
    ) -> None:
        self.method = method
        self.headers = headers
        self.timeout = timeout
        self.started = time.monotonic()
        self.deadline = None if timeout is None else self.started + timeout
        self.allowance = allowance
        self._on_end = on_end

    @property
    def terms(self) -> dict[str, Any]:
        """The arguments that bound a job."""
        return {"deadline": self.deadline, "allowance": self.allowance}

    @property
    def has_large_reply(self) -> bool:
        return self.allowance.reply_bytes > _SMALL_REPLY_BYTES

    @property
    def version_id(self) -> str:
        return self.version.id if self.version else ""

    @property
    def source_tokens(self) -> int:
        return sum(translation.source_tokens for translation in self.translations)

    @property
    def output_tokens(self) -> int:
        return sum(translation.hypotheses[0].output_tokens for translation in self.translations)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.seconds = time.monotonic() - self.started
        if isinstance(error, asyncio.CancelledError):
            expired = self.timeout is not None and self.seconds > self.timeout - _CLOCK_SLACK
            self.code = "DEADLINE_EXCEEDED" if expired else "CANCELLED"
        elif error is not None:
            self.code = status_of(error).grpc.name
        try:
            self._on_end(self, error)
        finally:
            # Errors end up in cycles, which would keep the request until the next collection.
            self.texts = self.translations = ()
            self.allowance.release()
            if error is not None:
                error.__traceback__ = None


class Handoff:
    """Wakes the loop once for all the sentences that end in a step, and not once for each."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending: deque[Callable[[], object]] = deque()
        self._woken = False

    def post(self, callback: Callable[[], object], *_: object) -> None:
        """Runs `callback` on the loop. Any thread may call this, as a future's callback too."""
        self._pending.append(callback)
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._woken = False  # first, so that a callback posted meanwhile is never left behind
        while self._pending:
            self._pending.popleft()()


class Service:
    def __init__(
        self,
        models: Models,
        keys: ApiKeys,
        observers: Sequence[Callable[[Call], None]],
        settings: ServerSettings,
    ) -> None:
        self.models = models
        self.keys = keys
        self.release = package_version("rnnserve")
        self._cpu = describe_cpu()
        self.calls: set[Call] = set()
        self._observers = observers
        self._budget = Budget(settings.max_memory)
        self._max_wait = settings.max_wait
        self._handoff = Handoff()
        self._workers = ThreadPoolExecutor(4, thread_name_prefix="text")
        self._tokenising = 0  # about how many sentences are with the workers

    def call(self, method: str, headers: Mapping[str, str], timeout: float | None) -> Call:
        """Enter the result, and check `keys` before looking at its request."""
        call = Call(method, headers, timeout, Allowance(self._budget, self._max_wait), self._end)
        self.calls.add(call)
        return call

    def info(self) -> ServerInfo:
        return ServerInfo(self.release, tuple(model.info() for model in self.models), self._cpu)

    async def translate(
        self,
        call: Call,
        model: str,
        texts: Sequence[str],
        options: Options,
        render: Callable[[list[Translation]], _T],
        length_ratio: float = 0.0,
    ) -> _T:
        """`render` makes the transport's reply, off the event loop if that is much work."""
        version = self._admit(call, model, len(texts))
        bulk = _bulk(texts, options.prefix)
        submit = partial(
            version.translator.submit, texts, options, length_ratio=length_ratio, **call.terms
        )
        job = await self._submit_aside(version, bulk, submit) if bulk else submit()
        call.texts = texts
        await self._wait(job)

        def finish() -> _T:
            call.translations = translations = job.result()
            return render(translations)

        reply = await self._aside(finish) if bulk or call.has_large_reply else finish()
        if call.translations and not (options.document or options.markup):
            version.admission.observe(call.translations[0].compute_seconds)
        return reply

    async def stream(
        self,
        call: Call,
        model: str,
        text: str,
        options: Options,
        render: Callable[[str, Translation | None], _T],
        send: Callable[[_T], Awaitable[None]],
    ) -> None:
        """The engine never waits for `send`. A slow reader only gets longer pieces."""
        version = self._admit(call, model, 1)
        news = asyncio.Event()
        notify = partial(self._handoff.post, news.set)
        bulk = _bulk([text], options.prefix)
        translator = version.translator
        submit = partial(translator.submit_stream, text, options, notify, **call.terms)
        job = await self._submit_aside(version, bulk, submit) if bulk else submit()
        call.texts = [text]
        try:
            while await news.wait() and not job.future.done():
                news.clear()
                if piece := await self._aside(job.read) if call.has_large_reply else job.read():
                    await send(render(piece, None))
        finally:
            job.future.cancel()
        job.future.result()

        def finish() -> _T:
            call.translations = [translation := job.result()]
            return render(job.read(), translation)

        await send(await self._aside(finish) if bulk or call.has_large_reply else finish())

    async def score(
        self,
        call: Call,
        model: str,
        sources: Sequence[str],
        targets: Sequence[str],
        render: Callable[[list[Score]], _T],
    ) -> _T:
        version = self._admit(call, model, len(sources))
        bulk = _bulk(sources) or _bulk(targets)
        submit = partial(version.translator.submit_score, sources, targets, **call.terms)
        job = await self._submit_aside(version, bulk, submit) if bulk else submit()
        call.texts = sources
        await self._wait(job)
        return await self._aside(lambda: render(job.result())) if bulk else render(job.result())

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _admit(self, call: Call, name: str, sentences: int) -> Version:
        model = self.models.find(name)
        call.model, version = model.name, model.current
        version.admission.check(version.engine.load(), version.calls, sentences, call.timeout)
        call.version = version
        version.calls += 1
        return version

    async def _submit_aside(self, version: Version, bulk: int, submit: Callable[[], _Job]) -> _Job:
        limits = version.translator.limits
        if self._tokenising >= limits.max_queue:
            raise OverloadedError("too many large requests are waiting. Try again later.")
        bulk = min(bulk, limits.max_sentences)
        self._tokenising += bulk
        submitting = self._workers.submit(submit)
        try:
            return await asyncio.wrap_future(submitting)
        except asyncio.CancelledError:
            submitting.add_done_callback(_abandon)
            raise
        finally:
            self._tokenising -= bulk

    def _aside(self, work: Callable[[], _T]) -> Awaitable[_T]:
        return asyncio.wrap_future(self._workers.submit(work))

    async def _wait(self, job: Job[Any]) -> None:
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        job.future.add_done_callback(partial(self._handoff.post, partial(_wake, ended)))
        try:
            await ended
        except asyncio.CancelledError:
            job.future.cancel()
            raise
        job.future.result()  # a failure needs no thread, and a stopping server has none

    def _end(self, call: Call, error: BaseException | None) -> None:
        self.calls.discard(call)
        replacement = self._judge(call, error) if call.code == "INTERNAL" and error else None
        if call.version is not None:
            call.version.calls -= 1
            if call.code == "DEADLINE_EXCEEDED" and len(call.texts) == 1:
                call.version.admission.observe_expiry(call.seconds)
        for observe in self._observers:
            observe(call)
        if replacement is not None:
            raise replacement from None

    def _judge(self, call: Call, error: BaseException) -> RnnserveError | None:
        """Logs a fault of the server's own, and says what the caller should hear in its place."""
        if call.version is not None and call.version.engine.failure is not None:
            call.code = "UNAVAILABLE"  # so that the caller tries another replica
            return UnavailableError("this server's engine has died, and it is stopping. Try again.")
        log_fault("call_failed", error, method=call.method, model=call.model)
        if isinstance(error, RnnserveError):
            return None
        return EngineError(f"the server failed with {type(error).__name__}. Its log has the stack.")


def _bulk(texts: Sequence[str], prefix: str = "") -> int:
    """About how many sentences a request holds, or zero for a small one."""
    if len(texts) > _SMALL_TEXTS:
        return len(texts)
    characters = sum(map(len, texts)) + len(prefix)
    return characters // _CHARACTERS_IN_A_SENTENCE if characters > _SMALL_CHARACTERS else 0


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _abandon(submitting: Future[_Job]) -> None:
    """The caller left while a worker was tokenising its request."""
    if not submitting.cancelled() and submitting.exception() is None:
        submitting.result().future.cancel()


def log_request(with_text: bool, call: Call) -> None:
    fields: dict[str, object] = {
        "method": call.method,
        "model": call.model,
        "version": call.version_id,
        "code": call.code,
        "seconds": round(call.seconds, 6),
        "texts": len(call.texts),
        "source_tokens": call.source_tokens,
        "output_tokens": call.output_tokens,
    }
    if with_text:
        fields["sources"] = list(call.texts)
        fields["translations"] = [translation.text for translation in call.translations]
    log("request", logging.INFO, **fields)
