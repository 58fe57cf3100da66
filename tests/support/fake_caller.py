"""Stands in for a listener's connection under virtual time."""

import asyncio

from gateway.core import now
from gateway.core.bodies.live_upload import LiveUpload
from gateway.core.failures import Failure
from gateway.server.caller import Caller, CallerLeft
from gateway.server.response import BODILESS
from tests.support.virtual_time import pause


class FakeCaller(Caller):
    def __init__(self, head, peer, got, body, leave_after, read_ms):
        """`body` is bytes, or a tuple of chunks and pauses in ms. Reading each part of a stream takes `read_ms`."""
        super().__init__(head, peer)
        self.got = got
        self._parts, self._leave_after, self._read_ms = (
            list(body) if isinstance(body, tuple) else [body],
            leave_after,
            read_ms,
        )
        self._began_at, self._busy_until, self._sending = now(), None, None

    @property
    def _elapsed_ms(self):
        return (now() - self._began_at) * 1000

    def listen(self, upload, interrupt):
        self._sending = asyncio.create_task(self._send(upload, interrupt))

    async def _send(self, upload, interrupt):
        try:
            while self._parts:
                part = self._parts.pop(0)
                upload.add(part, last=not self._parts) if isinstance(part, bytes) else await pause(part)
        except Failure as failure:
            interrupt(failure.copy())
        if self._leave_after is not None:
            await pause(self._leave_after - self._elapsed_ms)
            interrupt(CallerLeft())

    def answer(self, reply, headers):
        self.begin(reply.status, headers)
        self.write(b"" if reply.status in BODILESS else reply.body)
        self.end(reply.trailers)

    def begin(self, status, headers):
        self.got.status, self.got.fields = status, headers

    def write(self, chunk):
        self.sent_bytes, self.last_sent = self.sent_bytes + len(chunk), chunk
        if chunk:
            self.got.body += chunk
            self.got.arrivals.append(self._elapsed_ms)
        self._busy_until = now() + self._read_ms / 1000 if self._read_ms else None

    def offer(self, chunk):
        if has_room := self.has_room:
            self.write(chunk)
        return has_room

    def end(self, trailers):
        self.got.whole, self._busy_until = True, None

    @property
    def has_room(self):
        return self._busy_until is None

    async def room(self):
        if self._busy_until is not None:
            await asyncio.sleep(self._busy_until - now())
            self._busy_until = None

    def close(self):
        self.got.took = self._elapsed_ms
        if self._sending is not None:
            self._sending.cancel()
        self._sending = None


class FakeLiveCaller(FakeCaller):
    """A caller over gRPC or WebSocket, whose chunks are taken one by one. After the last, its request ends."""

    def new_upload(self, max_bytes, buffer_usage):
        return LiveUpload(self._next, max_bytes, buffer_usage)

    def listen(self, upload, interrupt):
        pass

    async def _next(self):
        while self._parts and not isinstance(self._parts[0], bytes):
            await pause(self._parts.pop(0))
        return self._parts.pop(0) if self._parts else None
