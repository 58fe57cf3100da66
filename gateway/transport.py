"""The only place that knows the upstream HTTP client, whose helpful defaults a proxy must switch off."""

import asyncio
import math
import re
from collections.abc import Callable
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from gateway.core import headers as h
from gateway.core.call import Call
from gateway.core.clock import now
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.policy import handover
from gateway.policy.per_replica import PerReplica

_KEEP_ALIVE_S = 4.0  # vLLM, SGLang and Qdrant close idle connections after 5 s
_LINGER_S = 0.25
_MAX_HEADER_BYTES = 64 << 10
_AUTOMATIC_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_TOKEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CLIENT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Transport:
    """Returns at the response's head. The body is the reply's stream."""

    def __init__(self) -> None:
        self._pooled = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S))
        self._handed_over = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=handover.WINDOW_S))
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))
        self._used: WeakSet[object] = WeakSet()
        self._handovers = PerReplica(handover.Handover)

    async def __call__(self, call: Call) -> Reply:
        # An upstream may close an idle connection just as a request goes out, and nothing shows whether
        # it read that request. So only a call that may be sent twice takes a pooled connection.
        if call.repeatable:
            sending = _Sending(call, self._used)
            try:
                return await sending.through(self._pooled)
            except UpstreamFailed as failure:
                if not (sending.reused and failure.code == "upstream_closed"):
                    raise
            call.trace.decide("resend", "the upstream closed an idle connection")
        elif call.was_queued and call.replica is not None:  # a worker would be idle while it connects
            state = self._handovers[call.replica]
            if state.is_trusted or state.starts_trial(now()):
                return await self._hand_over(call, state)
        return await _Sending(call, self._used).through(self._fresh)

    async def _hand_over(self, call: Call, state: handover.Handover) -> Reply:
        sending, is_trial = _Sending(call, self._used), not state.is_trusted
        try:
            reply = await sending.through(self._handed_over)
        except UpstreamFailed as failure:
            if sending.reused and failure.code == "upstream_closed":
                state.saw_lost_request()
            raise

        def look() -> None:
            state.saw_trial(stayed_open=sending.is_connected())

        def watch(_: Outcome) -> None:
            asyncio.get_running_loop().call_later(handover.WATCH_S, look)

        if is_trial:
            reply.on_close(watch)
        return reply

    async def aclose(self) -> None:
        for session in (self._pooled, self._handed_over, self._fresh):
            await session.close()


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        request_class=_Request,
        response_class=_Response,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=_AUTOMATIC_HEADERS,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )


class _Sending:
    def __init__(self, call: Call, used: WeakSet[object]) -> None:
        self._call = call
        self._used = used
        self.reused = False
        self.is_connected: Callable[[], bool] = lambda: False

    async def through(self, session: aiohttp.ClientSession) -> Reply:
        call = self._call
        headers = call.headers if call.body is None else h.without(call.headers, (h.CONTENT_LENGTH,))
        response = await session.request(
            call.method,
            URL(f"{call.url}?{call.query}" if call.query else call.url, encoded=True),
            headers=[(name.decode(), h.as_text(value)) for name, value in headers],
            data=call.upload.flow() if call.body is None else call.body.raw or None,
            allow_redirects=False,
            ssl=call.tls or True,
            server_hostname=_name_to_verify(call),
            middlewares=(self._translate_errors,),
        )
        if not 200 <= response.status <= 599:
            response.close()
            raise UpstreamFailed("upstream_invalid", f"The upstream answered with the status {response.status}.")
        body = _Body(response)
        reply = Reply(response.status, _headers_of(response), stream=body)
        reply.on_close(body.close)
        return reply

    async def _translate_errors(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # In a middleware, because aiohttp resends some requests by itself when it sees its own errors.
        assert isinstance(request, _Request)
        request.sending = self
        try:
            return await send(request)
        except aiohttp.ClientConnectorError as error:
            raise UpstreamFailed("upstream_unreachable", _unreachable(error), sent=False) from error
        except aiohttp.ClientResponseError as error:
            raise UpstreamFailed("upstream_invalid", "The upstream's answer is not valid HTTP.") from error
        except _CLIENT_ERRORS as error:
            raise UpstreamFailed("upstream_closed", "The upstream closed the connection with no answer.") from error

    def connected(self, request: aiohttp.ClientRequest, connection: Connection) -> None:
        self.reused = connection.protocol in self._used
        self._used.add(connection.protocol)
        if connection.protocol is not None:
            self.is_connected = connection.protocol.is_connected
        if math.isfinite(self._call.deadline_at):
            left_s = self._call.deadline_at - self._call.told_early_s - now()
            request.headers["x-remaining-budget-ms"] = str(max(int(left_s * 1000), 0))


def _name_to_verify(call: Call) -> str | None:
    """A certificate is for the service's name, not for the address of one of its pods."""
    host = call.replica and call.replica.host
    return URL(f"//{host}").raw_host if host and call.url.startswith("https:") else None


def _unreachable(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", None) or "it is not valid"
        return f"The upstream's certificate was refused: {reason.rstrip('.')}."
    if isinstance(error, aiohttp.ClientSSLError):
        return "The TLS handshake with the upstream failed."
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "The upstream's host name could not be resolved."
    return "The upstream did not accept the connection."


def _headers_of(response: aiohttp.ClientResponse) -> h.Headers:
    headers = [
        (name.lower(), value)
        for name, value in response.raw_headers
        if _TOKEN.fullmatch(name) and not _CONTROL_CHARACTER.search(value)
    ]
    if h.first(headers, b"transfer-encoding"):
        headers = h.without(headers, (h.CONTENT_LENGTH,))
    return h.end_to_end(headers)


class _Request(aiohttp.ClientRequest):
    sending: _Sending

    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        self.sending.connected(self, conn)
        return await super().send(conn)


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        await super().start(connection)
        if self.status == 500 and protocol is not None:  # uvicorn then closes the connection, without saying so
            protocol.close() if self.connection is None else protocol.force_close()
        return self

    def close(self) -> None:
        # A polite close would wait for a stalled upstream to read the rest of the upload.
        if self.connection is not None and self.connection.transport is not None:
            self.connection.transport.abort()
        super().close()


def _silence(closed: asyncio.Future[None]) -> None:
    """asyncio prints an exception that nobody has looked at."""
    if not closed.cancelled():
        closed.exception()


class _Body:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._closed: asyncio.Future[None] | None = None
        # When a chunk's framing is invalid, aiohttp closes the connection but never tells the body's reader.
        if response.connection is not None and response.connection.protocol is not None:
            self._closed = response.connection.protocol.closed
        if self._closed is None:
            self._connection_lost()
        else:
            self._closed.remove_done_callback(_silence)
            self._closed.add_done_callback(_silence)
            self._closed.add_done_callback(self._connection_lost)

    def _connection_lost(self, _: object = None) -> None:
        content = self._response.content
        if not content.is_eof() and content.exception() is None:
            content.set_exception(aiohttp.ClientPayloadError())

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except _CLIENT_ERRORS as error:
            raise UpstreamFailed("upstream_broke_off", "The upstream broke off its answer.") from error

    def abort(self, failure: Failure) -> None:
        if not self._response.content.is_eof():
            self._response.content.set_exception(failure)
            self._response.close()

    def close(self, outcome: Outcome) -> None:
        if self._closed is not None:
            self._closed.remove_done_callback(self._connection_lost)
        if self._response.content.is_eof():
            return
        if outcome is Outcome.OK:
            # The last event usually comes just before the body's end, which frees the connection for reuse.
            asyncio.get_running_loop().call_later(_LINGER_S, self._response.close)
        else:
            self._response.close()
