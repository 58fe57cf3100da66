"""An HTTP client so thin that it can time a thousand streams, and outrun what it measures."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import httptools
import orjson

from benchmarks.proxies import Proxy

EMBED = "/v1/embeddings", orjson.dumps({"model": "m", "input": "word " * 200})
STALL = "/v1/score", b"{}"


def chat(tokens: int, gap_ms: float) -> tuple[str, bytes]:
    messages = [{"role": "user", "content": f"{tokens} {gap_ms}"}]
    return "/v1/chat/completions", orjson.dumps(
        {"model": "m", "messages": messages, "max_tokens": tokens, "stream": True}
    )


class Answer(NamedTuple):
    status: int
    took_ms: float
    size: int


class Wire(asyncio.Protocol):
    """One connection."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy, self._parser = proxy, httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] | None = None
        self._size = 0

    @property
    def status(self) -> int:
        return self._parser.get_status_code()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    async def post(self, path: str, body: bytes, headers: str = "", *, expects: int | None = 200) -> Answer:
        if self.transport.is_closing():
            raise ConnectionError(f"{self._proxy.name} closed the connection.")
        self._answer, self._size = asyncio.get_running_loop().create_future(), 0
        head = f"POST {self._proxy.prefix}{path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        head += f"authorization: Bearer {self._proxy.key}\r\ncontent-length: {len(body)}\r\n{headers}\r\n"
        self._sent_at = time.perf_counter()
        self.transport.writelines([head.encode(), body])
        if expects not in (None, (answer := await self._answer).status):
            raise RuntimeError(f"{self._proxy.name} answered {answer.status} to {path}, not {expects}.")
        return answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._size += len(chunk)

    def on_message_complete(self) -> None:
        if self._answer is not None:  # a connection may be refused before it has asked anything
            self._answer.set_result(Answer(self.status, (time.perf_counter() - self._sent_at) * 1000, self._size))

    def connection_lost(self, _error: Exception | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(ConnectionError(f"{self._proxy.name} closed the connection."))


@contextlib.asynccontextmanager
async def wires(proxy: Proxy, count: int) -> AsyncIterator[list[Wire]]:
    connect = asyncio.get_running_loop().create_connection
    opened = [(await connect(lambda: Wire(proxy), "127.0.0.1", proxy.port))[1] for _ in range(count)]
    try:
        yield opened
    finally:
        for wire in opened:
            wire.transport.abort()
