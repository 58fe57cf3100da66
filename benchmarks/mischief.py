"""A plan with every layer on, an upstream that misbehaves in every way, and callers that do too."""

import asyncio
import contextlib
import socket
import struct
from collections import Counter
from random import Random
from typing import Any

import httptools
import orjson

from gateway.core.bodies.body import Document

KEY = "a-key-for-the-soak"

_FAULTS = (
    "reset",
    "close",
    "half head",
    "half body",
    "stall",
    "stall midway",
    "garbage",
    "garbage midway",
    "500",
    "429",
)
_MANNERS = ("leaves", "stops reading", "half sends", "half sends and leaves")
_TENSOR = {"name": "X", "datatype": "FP32"}
_MEDIA_TYPES = {b"completions": b"text/event-stream", b"audio": b"audio/wav"}


def plan(port: int) -> Document:
    """Each replica and shard is a path on the one upstream."""

    def urls(*names: str) -> list[str]:
        return [f"http://127.0.0.1:{port}/{name}" for name in names]

    shards = [{"urls": urls("a", "b")}, {"urls": urls("c")}]
    upstreams = {
        "triton": {"kind": "triton", "urls": urls("a", "b"), "pool": "gpu", "forward": ["priority", "timeout"]},
        "llm": {"kind": "openai", "urls": urls("a", "b"), "pool": "gpu", "warm_up": [{"path": "/v1/models"}]},
        "spare": {"kind": "openai", "urls": urls("c"), "max_concurrency": "auto"},
        "vectors": {"kind": "qdrant", "shards": shards, "min_shards": 1, "order": "desc"},
        "web": {"kind": "http", "urls": urls("a", "b"), "max_concurrency": 16},
    }
    apology, spare = {"static": {"text": "Sorry."}}, {"upstream": "spare"}
    stages: list[Document] = [
        {"name": "infer", "upstream": "triton", "priority": "high", "batch": {}},
        {"name": "embed", "upstream": "llm", "batch": {}, "cache": {"ttl_s": 1}, "fallback": [spare, "cache"]},
        {"name": "search", "upstream": "vectors", "fallback": ["cache", "skip"], "optional": True},
        {"name": "write", "upstream": "llm", "priority": "low", "idle_ms": 100, "fallback": [spare, "cache", apology]},
        {"name": "speak", "upstream": "web", "until": "first_token", "idle_ms": 200, "idempotent": True},
        {"name": "watch", "upstream": "web", "mode": "observe"},
    ]
    cures = {"budget_ms": 300, "hedge": {"after_ms": 30}, "retry": {}, "breaker": {"open_s": 0.5, "window_s": 1}}
    return {
        "auth": {"keys": [KEY]},
        "limits": {"cache_mb": 2},
        "pools": {"gpu": {"max_concurrency": 8, "reserve": 1, "preempt": True}},
        "upstreams": upstreams,
        "pipelines": {"p": {"budget_ms": 1800, "entry": "web", "stages": [each | cures for each in stages]}},
    }


class Upstream:
    def __init__(self, seed: int) -> None:
        self._rng = Random(seed)
        self.fault_share = 0.1
        self.faults: Counter[str] = Counter()

    async def listen(self) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=2048)

    async def answer(self, transport: Any, path: bytes, body: bytes) -> None:
        rng, media_type = self._rng, _MEDIA_TYPES.get(path.rpartition(b"/")[2], b"application/json")
        fault = rng.choice(_FAULTS) if body and rng.random() < self.fault_share else "none"
        self.faults[fault] += 1
        pieces = _pieces(path, orjson.loads(body or b"{}"), rng)
        if len(pieces) == 1 and path.endswith(b"completions"):
            media_type = b"application/json"
        status = fault.encode() if fault.isdigit() else b"200"
        head = b"HTTP/1.1 %b X\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n" % (status, media_type)
        writes = [head, *(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces), b"0\r\n\r\n"]
        midway = rng.randrange(1, len(writes) - 1)
        begun, noise = [*writes[:midway], writes[midway][:-9]], rng.randbytes(200)
        spoilt = {"half head": [head[:20]], "half body": begun, "stall midway": begun, "garbage": [noise]}
        spoilt |= {"garbage midway": [*begun, noise], "reset": [], "close": [], "stall": []}
        await asyncio.sleep(rng.expovariate(1 / 0.01))
        for data in spoilt.get(fault, writes):
            if transport.is_closing():
                return
            transport.write(data)
            await asyncio.sleep(0.005 * (len(pieces) > 1))
        if fault in spoilt and not fault.startswith("stall") and not transport.is_closing():
            (_reset(transport) if fault == "reset" else transport.close())


def _pieces(path: bytes, asked: Document, rng: Random) -> list[bytes]:
    """Of a sound answer."""
    answer: Document = {"data": [{"id": "m"}], "version": "1.21.0"}
    if path.endswith(b"audio"):
        return [b"x" * asked["piece_bytes"]] * 8
    if path.endswith(b"completions") and asked.get("stream"):
        parts = [{"delta": {"content": " word"}}] * min(rng.randrange(1, 80), asked.get("max_tokens", 80))
        events = (orjson.dumps({"choices": [part]}) for part in (*parts, {"delta": {}, "finish_reason": "stop"}))
        return [b"data: %b\n\n" % event for event in (*events, b"[DONE]")]
    if path.endswith(b"completions"):
        answer = {"choices": [{"message": {"content": "word"}, "finish_reason": "stop"}]}
    elif path.endswith(b"embeddings"):
        answer = {"data": [{"index": index, "embedding": [0.5]} for index in range(len(asked["input"]))]}
    elif path.endswith(b"infer"):
        answer = {"outputs": asked["inputs"]}
    elif path.endswith(b"query"):
        answer = {"result": {"points": [{"id": rng.randrange(9), "score": rng.random()}]}, "status": "ok"}
    return [orjson.dumps(answer)]


def _reset(transport: Any) -> None:
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


class _Connection(asyncio.Protocol):
    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self._parser = upstream, httptools.HttpRequestParser(self)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path, self._body = url.partition(b"?")[0], b""

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        self._answering = asyncio.create_task(self._upstream.answer(self._transport, self._path, self._body))


class Callers:
    def __init__(self, seed: int, port: int) -> None:
        self._rng, self._port = Random(seed), port
        self.rude_share, self.patience_s = 0.15, 1.5
        self.calls: Counter[str] = Counter()  # by stage
        self.manners: Counter[str] = Counter()

    async def run(self, run_id: str) -> None:
        rng = self._rng
        topic, messages = rng.randrange(500), [{"role": "user", "content": str(rng.randrange(500))}]
        requests: list[tuple[str, str, Document]] = [
            ("entry", "/ask", {}),
            ("infer", "/v2/models/m/infer", {"inputs": [_TENSOR | {"shape": [1, 1], "data": [topic]}]}),
            ("embed", "/v1/embeddings", {"model": "m", "input": [str(topic)]}),
            ("search", "/collections/c/points/query", {"query": [topic], "limit": 2}),
            ("write", "/v1/chat/completions", {"model": "m", "messages": messages, "stream": rng.random() < 0.5}),
            ("speak", "/audio", {"piece_bytes": 100}),
            ("watch", "/ask", {}),
        ]
        for stage, path, body in requests:
            manner = rng.choice(_MANNERS) if rng.random() < self.rude_share else "waits"
            if manner == "stops reading" and stage == "speak":
                body = {"piece_bytes": 1 << 20}  # more than the sockets can take
            await self._call(f"/p/{stage}{path}", run_id, orjson.dumps(body), manner)
            self.calls[stage] += 1
            self.manners[manner] += 1

    async def _call(self, path: str, run_id: str, body: bytes, manner: str) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"POST {path} HTTP/1.1\r\nhost: gateway\r\nx-gateway-key: {KEY}\r\nx-budget-id: {run_id}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        writer.write(head.encode() + (body[:1] if manner.startswith("half") else body))
        patience_s = self._rng.expovariate(1 / 0.03) if manner.endswith("leaves") else self.patience_s
        with contextlib.suppress(TimeoutError, ConnectionError), contextlib.closing(writer):
            async with asyncio.timeout(patience_s):
                await (asyncio.Future() if manner == "stops reading" else reader.read())
