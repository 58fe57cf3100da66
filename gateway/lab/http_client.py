"""The HTTP client of the traffic and load generators. It is the gateway's own, to outrun what it measures."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from functools import partial
from ssl import SSLContext
from typing import Self

from yarl import URL

from gateway.core import Outcome, Reply
from gateway.core.reply import ClosedOnError
from gateway.transport.connector import Connector, origin_of
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.exchange import Exchange
from gateway.transport.http1.pool import Pool
from gateway.transport.http1.request import request_head
from gateway.transport.http1.response import ResponseReader

JSON = {"content-type": "application/json"}


class HttpClient:
    """It follows no redirect, keeps no cookie and never sends a request twice. Its methods raise Failure."""

    def __init__(self) -> None:
        self._connector, self._pool = Connector(), Pool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes = b"", tls: SSLContext | None = None
    ) -> AsyncIterator[Reply]:
        """Gives the reply at its head."""
        parsed = URL(url)
        origin = origin_of(str(parsed.origin()), tls)
        fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        head = request_head(method, parsed.raw_path_qs, origin.host_header, fields, len(body), {})
        connection = self._pool.take(origin) or await self._connector.connect(origin, Connection)
        reply = await Exchange(connection, ResponseReader(method), partial(self._pool.keep, origin)).send((head, body))
        with ClosedOnError(reply):
            yield reply
        reply.close(Outcome.OK)

    async def fetch(self, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None) -> Reply:
        """A POST if there is a body, and otherwise a GET. The reply has all of its body."""
        async with self.stream("GET" if body is None else "POST", url, headers or {}, body or b"") as reply:
            return Reply(reply.status, reply.headers, b"".join([chunk async for chunk in chunks_of(reply)]))


async def chunks_of(reply: Reply) -> AsyncIterator[bytes]:
    if reply.body:
        yield reply.body
    while reply.stream is not None and (chunk := await reply.stream.read()):
        yield chunk
