"""The data plane: a bare ASGI callable, and the last owner of every Reply."""

import asyncio
import logging

from gateway.core import ENTRY, Branch, Call, Context, Outcome, Reply, Trace, now, unix_time
from gateway.core.bodies.buffers import FREE_BYTES, Buffers, BufferUsage
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure, Fault, InternalError, Rejected, Shed, TimedOut, too_large
from gateway.core.http import headers as h
from gateway.core.timers import Timer
from gateway.protocols import likely_protocol
from gateway.protocols.http.protocol import HttpProtocol
from gateway.server.cors import CorsPolicy
from gateway.server.http1.asgi import HANG_UP, Message, Receive, Send
from gateway.server.http1.caller import Caller, CallerLeft
from gateway.server.http1.response import BODILESS, reply_for, response_headers
from gateway.server.keys import Keys
from gateway.server.routing import declared_size, route
from gateway.stack.stacks import Stacks
from gateway.telemetry.recorder import Recorder

_SLOW_READER_GRACE_S = 1.0  # chosen: past the allowance, for a caller to take in what was written in time
_STOPPING = "The gateway is stopping."
_LAST_EVENTS = (b"data: [DONE]", b"data:[DONE]")  # for a stream that no layer reads, such as an application's

_errors = logging.getLogger("gateway")


class Proxy:
    def __init__(self, stacks: Stacks, recorder: Recorder) -> None:
        self.recorder = recorder
        self.buffers, self.loop_lag = Buffers(), stacks.dependencies.loop_lag
        self.starts_runs = True  # at entry routes
        self._handlers: dict[_Handler, asyncio.Task[None] | None] = {}
        self.follow(stacks)

    def follow(self, stacks: Stacks) -> None:
        """Commits the stacks, and sends new calls to them. Calls under way go on in the stacks in which they began."""
        stacks.commit()
        self.stacks, self.keys = stacks, Keys(stacks.plan.auth) if stacks.plan.auth else None
        self.cors = CorsPolicy(stacks.plan.cors) if stacks.plan.cors else None
        self.max_body_bytes = int(stacks.plan.limits.max_body_mb * (1 << 20))
        self.buffers.limit_bytes = max(stacks.plan.limits.buffer_mb * (1 << 20), 2 * self.max_body_bytes)

    async def __call__(self, scope: Message, receive: Receive, send: Send, port: int | None = None) -> None:
        """Serves one call. `port` is set if it came to a stage's own port."""
        # Before keys and routes: a browser sends no key with it, and would hide a 404 for the call itself.
        if self.cors is not None and h.is_preflight(scope["method"], scope["headers"]):
            reply = self.cors.preflight(scope["headers"])
            await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
            await send({"type": "http.response.body", "body": reply.body})
            return
        handler = _Handler(self, scope, receive, send, port)
        self._handlers[handler] = asyncio.current_task()
        try:
            await handler.run()
        finally:
            handler.release_buffers()
            del self._handlers[handler]

    @property
    def has_entry_calls(self) -> bool:
        return any(handler.holds_a_run for handler in self._handlers)

    def end_streams(self) -> None:
        """Ends every open stream the way its deadline would."""
        for handler in self._handlers:
            handler.end_stream()

    async def cancel_calls(self) -> None:
        if tasks := list(filter(None, self._handlers.values())):
            for handler in self._handlers:
                handler.cancel()
            await asyncio.wait(tasks, timeout=1)


class _Handler:
    def __init__(self, proxy: Proxy, scope: Message, receive: Receive, send: Send, port: int | None) -> None:
        self._proxy, self._scope, self._send, self._port = proxy, scope, send, port
        self._request_bytes = BufferUsage(proxy.buffers)
        self._answer_bytes = BufferUsage(proxy.buffers, is_for_answers=True)
        self._context = Context(now(), unix_time(), self._answer_bytes)
        self._trace = Trace(self._context)
        self._upload = Upload(declared_size(scope["headers"]), proxy.max_body_bytes, self._request_bytes)
        self._caller = Caller(scope, receive, self._upload)
        self._protocol: HttpProtocol | None = None
        self._route: str = scope["path"]
        self._reply: Reply | None = None
        self._head_sent = False
        self._sent_bytes, self._last_sent = 0, b""  # of a stream
        self._lingers = False  # its response is kept open after the call has ended

    async def run(self) -> None:
        trace, outcome = self._trace, Outcome.CANCELLED
        try:
            outcome = await self._outcome()
        finally:
            if self._reply is not None:
                self._reply.close(outcome)
            trace.request_bytes = self._upload.declared_size or self._upload.size
            self._upload.forget()  # a refused caller may go on sending for a while
            trace.finish(outcome, now())
            try:
                await asyncio.sleep(0)  # uvloop sends the answer at the end of this turn, and it need not wait
            finally:
                self._proxy.recorder.call_ended(trace)
        if self._lingers:
            if not self._upload.complete:
                await self._caller.discard_upload()
            await self._send({"type": "http.response.body"})

    def release_buffers(self) -> None:
        met_failure = self._trace.outcome is not Outcome.OK or len(self._context.attempts) > 1
        self._request_bytes.release(met_failure=met_failure)
        self._answer_bytes.release(met_failure=met_failure)

    @property
    def holds_a_run(self) -> bool:
        return self._context.stage == ENTRY and self._trace.linked

    def end_stream(self) -> None:
        if self._reply is not None and self._reply.stream is not None:
            self._reply.stream.abort(TimedOut("gateway_stopping", _STOPPING, Fault.GATEWAY))

    def cancel(self) -> None:
        self._caller.interrupt(Shed("gateway_stopping", _STOPPING, 0))

    async def _outcome(self) -> Outcome:
        try:
            return await self._forward()
        except CallerLeft:
            return Outcome.CANCELLED
        except Failure as failure:
            return await self._fail(failure)
        except Exception:
            _errors.exception("A call to %s/%s failed inside the gateway.", self._context.pipeline, self._context.stage)
            return await self._fail(InternalError())

    async def _forward(self) -> Outcome:
        proxy, cors = self._proxy, self._proxy.cors
        endpoint, request = route(proxy.stacks, proxy.keys, self._scope, self._port, self._upload, self._trace)
        self._protocol, self._route = endpoint.protocol, request.route
        if cors is not None and endpoint.protocol.checks_origin and self._context.stage != ENTRY:
            request = request.with_headers(cors.without_allowed_origin(request.headers))
        proxy.recorder.call_began(call := Call(request, self._context, self._trace, Branch()))
        self._check()
        try:
            async with self._caller:
                reply = self._reply = await endpoint.service(call)
                self._trace.output = reply.output or self._trace.output
                await self._answer(reply)
        except CallerLeft:
            if not self._has_sent_all:  # SDKs hang up at the last event, and curl at the stated length
                raise
        self._trace.shortened = reply.outcome is Outcome.PARTIAL
        return reply.reported_outcome

    @property
    def _has_sent_all(self) -> bool:
        if self._reply is None or not self._head_sent:
            return False
        has_said_all = self._reply.stream is not None and self._reply.stream.has_said_all
        is_at_length = h.first(self._reply.headers, h.CONTENT_LENGTH) == b"%d" % self._sent_bytes
        return has_said_all or is_at_length or self._last_sent.rstrip().endswith(_LAST_EVENTS)

    def _check(self) -> None:
        if (h.first(self._scope["headers"], b"upgrade") or b"").lower() == b"websocket":
            raise Rejected(400, "websocket_unsupported", "WebSocket is not covered; connect to the server directly.")
        if (self._upload.declared_size or 0) > self._proxy.max_body_bytes:
            raise too_large(self._proxy.max_body_bytes)
        self._request_bytes.check(self._upload.declared_size or 0)
        if self._context.stage == ENTRY and not self._proxy.starts_runs:
            raise Shed("gateway_stopping", _STOPPING, 0)

    async def _fail(self, failure: Failure) -> Outcome:
        self._trace.error = failure.code
        if self._head_sent:
            # A tidy end would pass the part off as the whole.
            self._scope[HANG_UP]()
        else:
            protocol = self._protocol or likely_protocol(self._route)
            await self._answer(reply_for(failure, protocol, self._route, self._trace, now()))
        return failure.outcome

    async def _answer(self, reply: Reply) -> None:
        trace, context, method = self._trace, self._context, self._scope["method"]
        headers = response_headers(reply, trace, method, now())
        if self._proxy.cors is not None:
            headers = self._proxy.cors.applied(headers, self._scope["headers"])
        if not self._upload.complete and reply.stream is None:
            headers.append((b"connection", b"close"))
            self._lingers = True
        await self._send({"type": "http.response.start", "status": reply.status, "headers": headers})
        trace.status, self._head_sent = reply.status, True
        body = b"" if reply.status in BODILESS else reply.body
        if reply.stream is None:
            # The last message waits for the caller to have read this one, which until then counts as held.
            self._lingers |= len(body) > FREE_BYTES
            await self._send({"type": "http.response.body", "body": body, "more_body": self._lingers})
            return
        limit = None
        if not (context.observed or context.is_charged_to_first_token):
            give_up_at = context.started_at + context.allowance_s + _SLOW_READER_GRACE_S
            limit = Timer(give_up_at, self._give_up_on_reader)
        try:
            while True:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
                self._sent_bytes, self._last_sent = self._sent_bytes + len(body), body
                if not (body := await reply.stream.read()):
                    break
            await self._send({"type": "http.response.body"})
        finally:
            if limit is not None:
                limit.cancel()

    def _give_up_on_reader(self) -> None:
        self._caller.interrupt(TimedOut("caller_too_slow", "The caller stopped reading.", Fault.CALLER))
