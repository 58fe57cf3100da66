"""An OpenAI-compatible upstream that costs next to nothing, so that what is measured is the proxy.

Embeddings and messages are answered at once. A chat's prompt is how many tokens to stream, and the milliseconds between
them. A response is one endless event, and /v1/endless-body is just that. /v1/classify fails, and any other POST is
never answered.
"""

import asyncio
import sys
from random import Random
from typing import Any

import httptools
import orjson

from gateway.cli.common import run_async

_VECTOR = {"object": "embedding", "index": 0, "embedding": [round(Random(n).gauss(0, 1), 7) for n in range(384)]}
_USAGE = {"prompt_tokens": 256, "total_tokens": 256}
_EMBEDDING = orjson.dumps({"object": "list", "model": "m", "data": [_VECTOR], "usage": _USAGE})
_CHUNK = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "m"}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def _framed(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    return _framed(orjson.dumps(_CHUNK | {"choices": [choice]}))


_ROLE, _TOKEN = _event({"role": "assistant", "content": ""}), _event({"content": " word"})
_ENDING = _event({}, "stop") + _framed(b"[DONE]") + b"0\r\n\r\n"


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url, self._body = url, b""

    def on_body(self, chunk: bytes) -> None:
        if self._url.endswith(b"completions"):
            self._body += chunk

    def on_message_complete(self) -> None:
        if self._parser.get_method() == b"GET":
            self._answer(b'{"object": "list", "data": [{"id": "m"}]}')
        elif self._url.endswith((b"embeddings", b"messages")):
            self._answer(_EMBEDDING)
        elif self._url.endswith(b"classify"):
            self._transport.write(b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n")
        elif self._url.endswith((b"responses", b"endless-body")):
            media_type = b"text/event-stream" if self._url.endswith(b"responses") else b"application/json"
            self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n\r\n" % media_type)
            self._pour()
        elif self._body:
            tokens, gap_ms = orjson.loads(self._body)["messages"][0]["content"].split()
            self._transport.write(_STREAM_HEAD + _ROLE)
            self._write(int(tokens), float(gap_ms) / 1000)

    def _pour(self) -> None:
        if not self._transport.is_closing():
            if not self._transport.get_write_buffer_size():
                self._transport.write(b"x" * 250_000)
            asyncio.get_running_loop().call_later(0.01, self._pour)

    def _answer(self, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)

    def _write(self, tokens_left: int, gap_s: float) -> None:
        if not self._transport.is_closing():
            self._transport.write(_TOKEN if tokens_left else _ENDING)
            if tokens_left:
                asyncio.get_running_loop().call_later(gap_s, self._write, tokens_left - 1, gap_s)


async def _serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    run_async(_serve(int(sys.argv[1])))
