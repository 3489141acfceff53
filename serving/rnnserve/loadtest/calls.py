"""What is sent, what it is sent to, and what is noted about each call."""

import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

OK = "OK"
INTERRUPTED = "INTERRUPTED"  # the load tester's own; all others are the names of gRPC statuses

MAX_RATE = 100_000.0
MAX_IN_FLIGHT = 20_000  # bounds a worker's memory when the server stops answering
MAX_WORKERS = 128  # their pipes must stay below select()'s highest descriptor

# Scores drift with the batch on a GPU, where the text does not.
_SCORE_TOLERANCE = 0.01

Request = tuple[str, ...]  # the texts of one call


class Content(NamedTuple):
    """Every hypothesis of a reply, in order."""

    texts: tuple[str, ...]
    scores: tuple[float, ...] = ()

    def matches(self, other: "Content") -> bool:
        return self.texts == other.texts and all(
            math.isclose(mine, theirs, rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_TOLERANCE)
            for mine, theirs in zip(self.scores, other.scores, strict=False)
        )


class Reply(NamedTuple):
    status: str = OK
    message: str = ""  # why it failed
    content: Content = Content(())
    queue: float = 0.0  # seconds, as the server states them
    compute: float = 0.0
    tokens: int = 0
    chunks_after: Sequence[float] = ()  # seconds from the send to each piece of a stream


class Call(NamedTuple):
    """Times are seconds from the start of the step."""

    number: int
    scheduled: float
    sent: float
    finished: float
    reply: Reply


class Caller(Protocol):
    async def __call__(self, request: Request, /) -> Reply:
        """Make one call. A failure is a reply with another status, not an exception."""


class Target(Protocol):
    """A server to load. It is pickled and sent to each worker."""

    def connect(self, probe: Request, /) -> AbstractAsyncContextManager[Caller]:
        """Open a connection, and raise RnnserveError if no call on it could succeed."""


@dataclass(frozen=True)
class Workload:
    """The requests, which are sent in this order, over and over."""

    requests: Sequence[Request]

    def place(self, number: int) -> int:
        return number % len(self.requests)

    def request(self, number: int) -> Request:
        return self.requests[self.place(number)]
