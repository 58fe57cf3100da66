"""One request and its response, on one connection."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.http import HttpProcessingError, StreamWriter

from gateway.core import Call, Outcome, Reply, Stream
from gateway.core.bodies.chunks import paced
from gateway.core.failures import ErrorCode, Failure, UpstreamFailed
from gateway.core.http import headers as h
from gateway.transport import heads

_LINGER_S = 0.25  # chosen: for the end of the body to follow the last event
_MAX_HEADER_BYTES = 64 << 10  # a memory bound
_READ_AHEAD_BYTES = 64 << 10  # of a stream whose caller is slow
_NO_TIMEOUT = aiohttp.ClientTimeout()
_CLIENT_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)

# For each connection that has been used: what to call if it is lost.
_on_loss: WeakKeyDictionary[object, Callable[[], None] | None] = WeakKeyDictionary()


class Origin(NamedTuple):
    request: aiohttp.ClientRequest  # never sent: it tells a pool where to connect
    host: bytes


class Exchange(Stream):
    """Sends a request, and is then the stream of its reply."""

    _content: aiohttp.StreamReader

    def __init__(self, call: Call, origin: Origin, target: str) -> None:
        self._call, self._origin, self._target = call, origin, target
        self._uploading: asyncio.Task[None] | None = None
        self.is_reuse = False

    def is_connected(self) -> bool:
        return bool(self._protocol.is_connected())

    async def through(self, connector: aiohttp.TCPConnector) -> Reply:
        try:
            self._connection = await connector.connect(self._origin.request, [], _NO_TIMEOUT)
        except _CLIENT_ERRORS as error:
            raise UpstreamFailed("upstream_unreachable", _why_unreachable(error), sent=False) from error
        self._protocol = cast(Any, self._connection.protocol)
        try:
            self._send(closes=connector.force_close)
            message, self._content = await self._protocol.read()
            while 100 <= message.code < 200 and message.code != 101:
                message, self._content = await self._protocol.read()
            if not 200 <= message.code <= 599:
                raise UpstreamFailed("upstream_invalid", f"The upstream answered with the status {message.code}.")
        except BaseException as error:
            self._drop()
            if isinstance(error, HttpProcessingError):
                raise _failure(error, "upstream_invalid", "The upstream's answer is not valid HTTP.") from None
            if isinstance(error, _CLIENT_ERRORS):
                raise _failure(error, "upstream_closed", "The upstream closed the connection with no answer.") from None
            raise
        if message.code == 500:  # uvicorn then closes the connection, without saying so
            self._protocol.force_close()
        self._is_framed = message.chunked or "content-length" in message.headers or message.code in (204, 304)
        return self._reply(message.code, heads.response_headers(message.raw_headers))

    def _send(self, *, closes: bool) -> None:
        call, protocol = self._call, self._protocol
        if not protocol.is_connected():
            raise ConnectionResetError
        self.is_reuse = protocol in _on_loss
        if not self.is_reuse:
            _watch(protocol)
        protocol.set_response_params(
            skip_payload=call.request.method == "HEAD",
            read_until_eof=True,
            read_bufsize=_READ_AHEAD_BYTES,
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        head = heads.request_head(call, self._target, self._origin.host, closes=closes)
        raw = None if call.request.body is None else call.request.body.raw
        if isinstance(raw, bytes):
            protocol.transport.write(head + raw)
        else:
            protocol.transport.write(head)
            chunks = call.request.upload.flow() if raw is None else paced(raw.parts)
            self._uploading = asyncio.create_task(self._upload(chunks))

    async def _upload(self, chunks: AsyncIterator[bytes | memoryview]) -> None:
        writer = StreamWriter(self._protocol, asyncio.get_running_loop())
        if heads.is_chunked(self._call.request):
            writer.enable_chunking()
        try:
            async for chunk in chunks:
                await writer.write(chunk)
                await asyncio.sleep(0)  # or a body that is here already would go out in one turn of the loop
            await writer.write_eof()
        except _CLIENT_ERRORS:
            self._protocol.force_close()  # the reader meets the same loss, unless the answer came first

    def _reply(self, status: int, headers: h.Headers) -> Reply:
        content = self._content
        if content.is_eof() and content.exception() is None:
            body = content.read_nowait()
            self._release()
            return Reply(status, headers, body)
        if self._protocol in _on_loss:
            _on_loss[self._protocol] = self._lost
        else:
            self._lost()
        content.on_eof(self._release)
        reply = Reply(status, headers, stream=self)
        reply.on_close(self._close)
        return reply

    def _lost(self) -> None:
        """Fails the body's reader. On invalid chunk framing aiohttp closes the connection but never tells it."""
        if not self._content.is_eof() and self._content.exception() is None:
            self._content.set_exception(aiohttp.ClientPayloadError())

    async def read(self) -> bytes:
        try:
            chunk: bytes = await self._content.readany()
            if not (chunk or self._is_framed) and (closed := self._protocol.closed).done():
                closed.result()  # aiohttp takes even a reset for the end of an answer that has no length
        except Failure as failure:  # from `abort`. The reader keeps it, so it must not keep this frame.
            raise failure.with_traceback(None).copy() from None
        except (*_CLIENT_ERRORS, RuntimeError) as error:  # the last is aiohttp's word for a connection that has closed
            raise _failure(error, "upstream_broke_off", "The upstream broke off its answer.") from None
        return chunk

    def abort(self, failure: Failure) -> None:
        if not self._content.is_eof():
            self._content.set_exception(failure)
            self._drop()

    def _close(self, outcome: Outcome) -> None:
        if outcome is Outcome.OK and not self._content.is_eof():
            # The last event usually comes just before the body's end, which frees the connection for reuse.
            asyncio.get_running_loop().call_later(_LINGER_S, self._abandon)
        else:
            self._abandon()

    def _abandon(self) -> None:
        self._drop()
        self._lost()  # which makes the reader forget `_release`, and so ends a cycle

    def _release(self) -> None:
        transport, is_uploading = self._connection.transport, self._uploading and not self._uploading.done()
        if is_uploading or (transport is not None and transport.get_write_buffer_size()):
            self._drop()
        elif self._connection.protocol is not None:
            _on_loss[self._protocol] = None
            self._connection.release()

    def _drop(self) -> None:
        """Closes the connection, unless it has gone back to its pool."""
        if self._uploading is not None:
            self._uploading.cancel()
        if self._connection.protocol is not None:
            _on_loss.pop(self._protocol, None)
            # A polite close would wait for a stalled upstream to read the rest of the upload.
            self._protocol.abort()
            self._connection.close()


def _watch(protocol: Any) -> None:
    def closed(future: asyncio.Future[None]) -> None:
        if not future.cancelled():
            future.exception()  # asyncio prints one that nobody has looked at
        if (lost := _on_loss.pop(protocol, None)) is not None:
            lost()

    _on_loss[protocol] = None
    protocol.closed.add_done_callback(closed)


def _failure(error: BaseException, code: ErrorCode, cause: str) -> UpstreamFailed:
    """Translates a client error, and clears its traceback: aiohttp keeps the error, which makes a cycle."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return UpstreamFailed(code, cause)


def _why_unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", None) or "it is not valid"
        return f"The upstream's certificate was refused: {reason.rstrip('.')}."
    if isinstance(error, aiohttp.ClientSSLError):
        return "The TLS handshake with the upstream failed."
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "The upstream's host name could not be resolved."
    return "The upstream did not accept the connection."
