"""Stands in for gateway.transport under virtual time. A handler scripts the upstream through a Seen."""

import asyncio
import json

from gateway.core import Reply, Stream, now
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.http import headers as h


def as_bytes(value):
    return value if isinstance(value, bytes) else str(value).encode()


class Seen(Stream):
    """One request as the upstream saw it, and the means to answer it."""

    def __init__(self, call):
        self.request, self.url, self.at = call.request, call.attempt.url, now()
        self.told_ms = (call.context.deadline_at - call.context.told_early_s - now()) * 1000
        self.body = b"" if call.request.body is None else bytes(call.request.body.raw)
        self.aborted_at, self.was_refused, self.is_session = None, False, call.context.is_session
        self.head = asyncio.get_running_loop().create_future()
        self._chunks = asyncio.Queue()
        self._failure, self._sink, self._reader = None, None, None

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        value = h.first(self.request.headers, name.encode())
        return value and value.decode()

    def begin(self, content_type="text/event-stream", status=200, **headers):
        fields = {"content-type": content_type} | {name.replace("_", "-"): value for name, value in headers.items()}
        self.head.set_result((status, [(name.encode(), as_bytes(value)) for name, value in fields.items()]))

    def write(self, chunk):
        is_awaited = self._reader is not None and not self._reader.cancelling() and self._chunks.empty()
        if not (is_awaited and self._sink and isinstance(chunk, bytes) and chunk and self._sink(chunk)):
            self._chunks.put_nowait(chunk)

    def bypass(self, sink):
        self._sink = sink

    def event(self, data):
        self.write(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())

    def send(self, body, status=200, content_type="application/json", **headers):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(content_type, status, content_length=len(raw), **headers)
        self.write(raw)

    def drop(self):
        failure = UpstreamFailed("upstream_broke_off", "The upstream broke off its answer.")
        self.write(failure) if self.head.done() else self.head.set_result(failure)

    def refuse(self):
        self.was_refused = True
        self.head.set_result(UpstreamFailed("upstream_unreachable", "No connection.", sent=False))

    async def serve(self, handler):
        if self.request.body is None and not self.is_session:
            self.body = b"".join([chunk async for chunk in self.request.upload.flow()])
        await handler(self)
        self.write(b"")

    async def read(self):
        self._reader = asyncio.current_task()
        try:
            chunk = self._failure or await self._chunks.get()
        finally:
            self._reader = None
        if isinstance(chunk, Failure):
            raise chunk.copy()
        return chunk

    def abort(self, failure):
        if self.stop():
            self._failure = failure
            self.write(failure)

    def stop(self):
        self._sink = None
        if self.task.done() or self.aborted_at is not None:
            return False
        self.aborted_at = now()
        return self.task.cancel()


class FakeTransport:
    def __init__(self, handler):
        self.handler = handler
        self.seen = []

    async def __call__(self, call):
        seen = Seen(call)
        self.seen.append(seen)
        seen.task = asyncio.create_task(seen.serve(self.handler))
        seen.task.add_done_callback(lambda task: task.cancelled() or task.result())
        try:
            head = await asyncio.shield(seen.head)
        except BaseException:
            seen.stop()
            raise
        if isinstance(head, Failure):
            seen.stop()
            raise head.copy()
        reply = Reply(*head, stream=seen, is_session=seen.is_session)
        reply.on_close(lambda _: seen.stop())
        return reply
