"""The least that a Python proxy can cost: bare uvicorn, an HTTP client, and one JSON round trip for each request.

With a limit in milliseconds it is also the plain timer: when that has passed, it answers 504 or ends a stream.
"""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp
import httpx
import orjson
import uvicorn

from gateway.cli.common import run_async
from gateway.server.http1.asgi import Message, Receive, Send

_JSON = {"content-type": "application/json"}


class Floor:
    def __init__(self, client: str, upstream: str, limit_s: float | None) -> None:
        self._upstream, self._limit_s = upstream, limit_s
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._httpx = httpx.AsyncClient(limits=httpx.Limits(), trust_env=False) if client == "httpx" else None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        body, has_more = b"", True
        while has_more:
            message = await receive()
            body, has_more = body + message["body"], message.get("more_body", False)
        forwarding = self._forward(self._upstream + scope["path"], orjson.dumps(orjson.loads(body)), send)
        if self._limit_s is None:
            await forwarding
            return
        try:
            await asyncio.wait_for(forwarding, self._limit_s)
        except TimeoutError:
            if not scope["path"].endswith("completions"):
                await send({"type": "http.response.start", "status": 504, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body"})

    def _post(self, url: str, body: bytes) -> AbstractAsyncContextManager[Any]:
        if self._httpx is None:
            return self._session.post(url, data=body, headers=_JSON)
        return self._httpx.stream("POST", url, content=body, headers=_JSON)

    async def _forward(self, url: str, body: bytes, send: Send) -> None:
        async with self._post(url, body) as response:
            chunks: AsyncIterator[bytes] = response.aiter_raw() if self._httpx else response.content.iter_any()
            names = (name for name in ("content-type", "content-length") if name in response.headers)
            headers = [(name.encode(), response.headers[name].encode()) for name in names]
            status = response.status_code if self._httpx else response.status
            await send({"type": "http.response.start", "status": status, "headers": headers})
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})


async def _serve(port: str, client: str, upstream: str, limit_ms: str | None = None) -> None:
    app = Floor(client, upstream, None if limit_ms is None else float(limit_ms) / 1000)
    config = uvicorn.Config(
        app, port=int(port), interface="asgi3", lifespan="off", access_log=False, proxy_headers=False, backlog=4096
    )
    gc.freeze()
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    run_async(_serve(*sys.argv[1:]))
