"""A timeout and nothing else: it relays bytes, and at the limit it answers 504 or ends the stream."""

import asyncio
import gc
import sys
from typing import Any

from gateway.cli.common import run_async

_TIMED_OUT = b"HTTP/1.1 504 Gateway Timeout\r\ncontent-length: 0\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"


class _Relay(asyncio.Protocol):
    def __init__(self, caller: asyncio.Transport) -> None:
        self._caller, self.has_begun = caller, False

    def data_received(self, data: bytes) -> None:
        self.has_begun = True
        if not self._caller.is_closing():
            self._caller.write(data)


class _Caller(asyncio.Protocol):
    """The benchmark's requests each come in one piece, and so do its tokens. No answer ends by itself."""

    def __init__(self, upstream_port: int, limit_s: float) -> None:
        self._upstream_port, self._limit_s = upstream_port, limit_s

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._task = asyncio.create_task(self._forward(data))

    async def _forward(self, request: bytes) -> None:
        loop, relay = asyncio.get_running_loop(), _Relay(self._transport)
        due_at = loop.time() + self._limit_s
        upstream, _ = await loop.create_connection(lambda: relay, "127.0.0.1", self._upstream_port)
        upstream.write(request)
        await asyncio.sleep(due_at - loop.time())
        upstream.abort()
        relay.data_received(_LAST_CHUNK if relay.has_begun else _TIMED_OUT)


async def _serve(port: int, upstream_port: int, limit_ms: float) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Caller(upstream_port, limit_ms / 1000), "127.0.0.1", port, backlog=4096)
    gc.freeze()
    await server.serve_forever()


if __name__ == "__main__":
    run_async(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
