"""All that the two clients share: their requests, and what they make of a failed call."""

import dataclasses
import math
import random
import secrets
import time
from collections.abc import Iterable
from typing import Any

import grpc

from rnnserve.api.errors import EngineError, InputError, UnavailableError
from rnnserve.api.options import Options, merge_options
from rnnserve.client.channel import Failure, check_address, explain
from rnnserve.rpc import wire
from rnnserve.rpc.credentials import Connection, check_timeout
from rnnserve.v1 import translator_pb2 as pb

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_FOREVER = 1e8  # seconds; a much later deadline overflows in gRPC, and has then already passed

# A wrong address or certificate should be reported in under a second.
_RETRIES_OF_A_STRANGER = 4


class Attempts:
    """The retries and the time that one call has left."""

    def __init__(self, retries: int, timeout: float | None) -> None:
        self._retries = retries
        self._failed = 0
        self._deadline = math.inf
        if timeout is not None and timeout < _FOREVER:
            self._deadline = time.monotonic() + timeout

    def time_left(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline - time.monotonic()

    def pause_after(self, failure: Failure, reached_before: bool) -> float | None:
        """The seconds to wait before the next attempt, or None if there is to be none."""
        retries = self._retries if reached_before else min(self._retries, _RETRIES_OF_A_STRANGER)
        if not failure.passing or self._failed >= retries:
            return None
        # The jitter keeps the calls of one dead replica from coming back all at once.
        longest = min(_FIRST_PAUSE * 2.0 ** min(self._failed, 16), _LONGEST_PAUSE)
        pause = longest * random.uniform(0.7, 1.0)
        self._failed += 1
        return pause if time.monotonic() + pause < self._deadline else None


class Resumption:
    """Hides the text that a restarted stream repeats, so that the caller sees it once."""

    def __init__(self) -> None:
        self._shown = ""
        self._position = 0  # of the current attempt, in the text shown

    def restart(self) -> None:
        self._position = 0

    def unseen(self, piece: str, last: bool) -> str:
        repeated = self._shown[self._position : self._position + len(piece)]
        self._position += len(piece)
        if not piece.startswith(repeated) or (last and self._position < len(self._shown)):
            raise EngineError(
                "the stream broke, and the server that took over translates differently. "
                "Discard the text so far and call again."
            )
        new = piece[len(repeated) :]
        self._shown += new
        return new


class Session:
    def __init__(self, address: str, connection: Connection | None, fields: dict[str, Any]) -> None:
        check_address(address)
        self.address = address
        self.connection = dataclasses.replace(connection or Connection(), **fields)
        key = self.connection.api_key
        self.metadata = (("authorization", f"Bearer {key}"),) if key else None
        self.reached = False  # whether anything has ever answered at the address
        self.closed = False

    def translate_request(
        self, texts: Iterable[str], options: Options | None, fields: dict[str, Any]
    ) -> pb.TranslateRequest:
        request = pb.TranslateRequest(model=self.connection.model)
        _add_texts(request.texts, texts, "texts")
        if options is not None or fields:
            request.options.CopyFrom(_options(options, fields))
        return request

    def stream_request(
        self, text: str, options: Options | None, fields: dict[str, Any]
    ) -> pb.TranslateStreamRequest:
        unary = self.translate_request([text], options, fields)
        if unary.options.temperature and not unary.options.HasField("seed"):
            unary.options.seed = secrets.randbits(64)  # a retry must draw the same sample
        return pb.TranslateStreamRequest(text=text, options=unary.options, model=unary.model)

    def score_request(self, sources: Iterable[str], targets: Iterable[str]) -> pb.ScoreRequest:
        request = pb.ScoreRequest(model=self.connection.model)
        _add_texts(request.sources, sources, "sources")
        _add_texts(request.targets, targets, "targets")
        return request

    def attempts(self, timeout: float | None) -> Attempts:
        check_timeout(timeout)
        return Attempts(self.connection.retries, timeout or self.connection.timeout)

    def check_open(self) -> None:
        if self.closed:
            raise UnavailableError("this client is closed. Make a new one.")

    def pause_or_raise(self, cause: grpc.RpcError, attempts: Attempts) -> float:
        self.check_open()
        failure = explain(cause, self.address, self.connection.encrypted)
        self.reached |= failure.connected
        pause = attempts.pause_after(failure, self.reached)
        if pause is None:
            raise failure.error from cause
        return pause


def _options(options: Options | None, fields: dict[str, Any]) -> pb.Options:
    try:
        return wire.write_options(merge_options(options, fields))
    except UnicodeError:
        raise InputError("prefix holds a lone surrogate. Decode it from valid Unicode.") from None


def _add_texts(field: Any, texts: Iterable[str], name: str) -> None:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a list of texts, not {type(texts).__name__}.")
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"text {number} must be a str, not {type(text).__name__}.")
        try:
            field.append(text)
        except ValueError:
            raise InputError(
                f"text {number} holds a lone surrogate. Decode it from valid Unicode."
            ) from None
