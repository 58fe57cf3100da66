"""Takes one call from its caller through its stage's stack and back. It is the last owner of every Reply."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Any

from gateway.core import ENTRY, Branch, Call, Context, Outcome, Reply, Stream, Trace, WireProtocol, grpc, now, unix_time
from gateway.core.bodies.buffers import Buffers, BufferUsage
from gateway.core.failures import Failure, Fault, InternalError, Shed, TimedOut, too_large
from gateway.core.http import headers as h
from gateway.core.timers import Timer
from gateway.protocols import likely_protocol
from gateway.protocols.http.protocol import HttpProtocol
from gateway.server.caller import Caller, CallerLeft
from gateway.server.cors import CorsPolicy
from gateway.server.keys import Keys
from gateway.server.response import reply_for, response_headers
from gateway.server.routing import route
from gateway.stack.stacks import Stacks
from gateway.telemetry.recorder import Recorder

_SLOW_READER_GRACE_S = 1.0  # chosen: past the allowance, for a caller to take in what was written in time
_STOPPING = "The gateway is stopping."
_LAST_EVENTS = (b"data: [DONE]", b"data:[DONE]")  # for a stream that no layer reads, such as an application's

_errors = logging.getLogger("gateway")


@dataclass(slots=True, eq=False)
class Serving:
    """What calls are served with."""

    stacks: Stacks
    recorder: Recorder
    buffers: Buffers = field(default_factory=Buffers)
    keys: Keys | None = None
    cors: CorsPolicy | None = None
    max_body_bytes: int = 0
    starts_runs: bool = True  # at entry routes


class Handler:
    def __init__(self, serving: Serving, caller: Caller) -> None:
        self._serving, self._caller = serving, caller
        self._request_bytes = BufferUsage(serving.buffers)
        self._answer_bytes = BufferUsage(serving.buffers, is_for_answers=True)
        self._context = Context(
            now(), unix_time(), self._answer_bytes, wire=caller.wire, caller_leaves_at=caller.leaves_at
        )
        self._trace = Trace(self._context)
        self._upload = caller.new_upload(serving.max_body_bytes, self._request_bytes)
        self._protocol: HttpProtocol | None = None
        self._route = caller.head.path
        self._reply: Reply | None = None
        self._head_sent = False
        self._task: asyncio.Task[Any] | None = None  # while it can be interrupted
        self._interruption: Failure | CallerLeft | None = None

    async def run(self, task: asyncio.Task[Any]) -> None:
        """`task` is the one that it runs in."""
        trace, outcome = self._trace, Outcome.CANCELLED
        try:
            try:
                outcome = await self._forward(task)
            except CallerLeft:
                pass
            except Failure as failure:
                outcome = self._fail(failure)
            except Exception:
                _errors.exception(
                    "A call to %s/%s failed inside the gateway.", self._context.pipeline, self._context.stage
                )
                outcome = self._fail(InternalError())
            finally:
                self._finish(outcome, task.get_loop())
            if not self._caller.has_room and trace.error != "caller_too_slow":
                await self._caller.room()  # until the caller has read the answer, it counts as held
        finally:
            self._caller.close()
            self._request_bytes.release()
            self._answer_bytes.release()

    def _finish(self, outcome: Outcome, loop: asyncio.AbstractEventLoop) -> None:
        trace = self._trace
        if self._reply is not None:
            self._reply.close(outcome)
        trace.request_bytes = self._upload.declared_size or self._upload.size
        self._upload.forget()
        # uvloop sends the answer at the end of this turn, and it need not wait for the log.
        loop.call_soon(self._serving.recorder.call_ended, trace)
        trace.finish(outcome, now())

    @property
    def is_with_application(self) -> bool:
        return self._context.stage == ENTRY and (self._trace.linked or self._context.is_session)

    def end_stream(self) -> None:
        if self._reply is not None and self._reply.stream is not None:
            self._reply.stream.abort(TimedOut("gateway_stopping", _STOPPING, Fault.GATEWAY))

    def cancel(self) -> None:
        self._interrupt(Shed("gateway_stopping", _STOPPING, 0))

    def _interrupt(self, cause: Failure | CallerLeft) -> None:
        """Cancels whatever the call is waiting for. `_forward` then raises `cause`."""
        task, self._task = self._task, None
        if task is not None:
            self._interruption = cause
            task.cancel()

    async def _forward(self, task: asyncio.Task[Any]) -> Outcome:
        serving, cors = self._serving, self._serving.cors
        endpoint, request = route(serving.stacks, serving.keys, self._caller, self._upload, self._trace)
        self._protocol, self._route = endpoint.protocol, request.route
        if cors is not None and endpoint.protocol.checks_origin and self._context.stage != ENTRY:
            request = request.with_headers(cors.without_allowed_origin(request.headers))
        serving.recorder.call_began(call := Call(request, self._context, self._trace, Branch()))
        self._check()
        self._caller.listen(self._upload, self._interrupt)
        self._task = task
        try:
            reply = self._reply = await endpoint.service(call)
            self._trace.output = reply.output or self._trace.output
            if reply.stream is None:
                self._answer(reply)
            else:
                await self._stream(reply, reply.stream)
        except asyncio.CancelledError:
            if self._interruption is None or task.uncancel():
                raise
            if isinstance(self._interruption, Failure):
                raise self._interruption.copy() from None
            if not self._has_sent_all:  # SDKs hang up at the last event, and curl at the stated length
                raise CallerLeft from None
        finally:
            self._task = None
        self._trace.shortened = reply.outcome is Outcome.PARTIAL
        return reply.reported_outcome

    @property
    def _has_sent_all(self) -> bool:
        if self._reply is None or not self._head_sent:
            return False
        has_said_all = self._reply.stream is not None and self._reply.stream.has_said_all
        is_at_length = h.first(self._reply.headers, h.CONTENT_LENGTH) == b"%d" % self._caller.sent_bytes
        return has_said_all or is_at_length or self._caller.last_sent.rstrip().endswith(_LAST_EVENTS)

    def _check(self) -> None:
        serving, size = self._serving, self._upload.declared_size or 0
        if self._context.wire is WireProtocol.WEBSOCKET and serving.cors is not None:
            serving.cors.check_handshake(self._caller.head.headers)
        if size > serving.max_body_bytes:
            raise too_large(serving.max_body_bytes)
        self._request_bytes.check(size)
        if self._context.stage == ENTRY and not serving.starts_runs:
            raise Shed("gateway_stopping", _STOPPING, 0)

    def _fail(self, failure: Failure) -> Outcome:
        self._trace.error = failure.code
        protocol = self._protocol or likely_protocol(self._route, self._context.wire)
        reply = reply_for(failure, protocol, self._route, self._trace, now())
        if self._head_sent:  # the answer is left without its end, so that it is not taken for whole
            self._caller.break_off(reply.trailers)
            self._note_status(reply)
        else:
            self._answer(reply)
        return failure.outcome

    def _headers(self, reply: Reply) -> h.Headers:
        head, cors = self._caller.head, self._serving.cors
        headers = response_headers(reply, self._trace, head.method, now())
        return (
            headers if cors is None or self._context.wire is WireProtocol.GRPC else cors.applied(headers, head.headers)
        )

    def _answer(self, reply: Reply) -> None:
        self._caller.answer(reply, self._headers(reply))
        self._trace.status, self._head_sent = reply.status, True
        self._note_status(reply)

    def _note_status(self, reply: Reply) -> None:
        if self._context.wire is WireProtocol.GRPC:
            self._trace.grpc_status = grpc.code_in(reply.trailers)
            self._trace.status = reply.error_status or reply.status

    async def _stream(self, reply: Reply, stream: Stream) -> None:
        caller, context, limit = self._caller, self._context, None
        caller.begin(reply.status, self._headers(reply))
        self._trace.status, self._head_sent = reply.status, True
        if not (context.observed or context.is_charged_to_first_token):
            has_s = context.remaining_s if context.is_guarded else context.allowance_s
            limit = Timer(context.started_at + has_s + _SLOW_READER_GRACE_S, self._give_up_on_reader)
        try:
            stream.bypass(caller.offer)
            chunk = reply.body
            while True:
                caller.write(chunk)
                if not caller.has_room:
                    await caller.room()
                if not (chunk := await stream.read()):
                    break
            caller.end(reply.trailers)
            self._note_status(reply)
        finally:
            if limit is not None:
                limit.cancel()

    def _give_up_on_reader(self) -> None:
        self._interrupt(TimedOut("caller_too_slow", "The caller stopped reading.", Fault.CALLER))
