"""The client for asyncio."""

from collections.abc import AsyncGenerator, Iterable
from functools import cached_property
from typing import Any, Self

import grpc
from tenacity import AsyncRetrying

from rnnserve.api.options import Options
from rnnserve.api.results import Score, ServerInfo, Translation
from rnnserve.client.channel import channel_credentials, channel_options
from rnnserve.client.session import Resumption, Session
from rnnserve.rpc import wire
from rnnserve.rpc.credentials import Connection
from rnnserve.v1 import translator_pb2 as pb
from rnnserve.v1.translator_pb2_grpc import TranslatorStub


class AsyncClient:
    """`Client` with awaitable methods. Cancelling a task cancels its call on the server too."""

    def __init__(self, address: str, connection: Connection | None = None, **fields: Any) -> None:
        self._session = Session(address, connection, fields)
        self._credentials = channel_credentials(self._session.connection)
        self._channel: grpc.aio.Channel | None = None

    async def translate(
        self,
        texts: Iterable[str],
        options: Options | None = None,
        *,
        timeout: float | None = None,
        **fields: Any,
    ) -> list[Translation]:
        request = self._session.translate_request(texts, options, fields)
        reply = await self._call(self._stub.Translate, request, timeout)
        return list(map(wire.read_translation, reply.translations))

    def stream(
        self,
        text: str,
        options: Options | None = None,
        *,
        timeout: float | None = None,
        **fields: Any,
    ) -> AsyncGenerator[str, None]:
        request = self._session.stream_request(text, options, fields)
        return self._pieces(request, self._session.deadline(timeout))

    async def score(
        self, sources: Iterable[str], targets: Iterable[str], *, timeout: float | None = None
    ) -> list[Score]:
        request = self._session.score_request(sources, targets)
        reply = await self._call(self._stub.Score, request, timeout)
        return list(map(wire.read_score, reply.scores))

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return wire.read_info(await self._call(self._stub.Info, pb.InfoRequest(), timeout))

    async def close(self) -> None:
        self._session.closed = True
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _stub(self) -> TranslatorStub:
        # A channel belongs to the loop that it was made in, so it waits for the first call.
        address, options = self._session.address, channel_options(self._session.address)
        if self._credentials is None:
            self._channel = grpc.aio.insecure_channel(address, options)
        else:
            self._channel = grpc.aio.secure_channel(address, self._credentials, options)
        return TranslatorStub(self._channel)  # type: ignore[no-untyped-call]

    async def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        session, deadline = self._session, self._session.deadline(timeout)
        async for attempt in session.attempts(AsyncRetrying, deadline):
            with attempt:
                reply = await method(request, **session.call_arguments(deadline))
        session.reached = True
        return reply

    async def _pieces(self, request: object, deadline: float) -> AsyncGenerator[str, None]:
        session, resumption = self._session, Resumption()
        async for attempt in session.attempts(AsyncRetrying, deadline):
            with attempt:
                resumption.restart()
                call = self._stub.TranslateStream(request, **session.call_arguments(deadline))
                try:
                    async for reply in call:
                        session.reached = True
                        if piece := resumption.unseen(reply.text, reply.HasField("translation")):
                            yield piece
                finally:
                    call.cancel()
