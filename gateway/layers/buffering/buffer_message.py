"""Reads a gRPC request under the deadline if it is one message that may be sent again. Any other flows through."""

from gateway.core import Call, Reply, Service, WireProtocol, now
from gateway.core.bodies.body import Body
from gateway.core.bodies.live_upload import LiveUpload
from gateway.core.failures import Rejected, upload_stalled
from gateway.core.timers import Timeout
from gateway.layers.buffering.buffer_request import give_up_at
from gateway.layers.site import Site, Traffic

_END_FOLLOWS_S = 0.05  # chosen: a client sends the end with its only message, so only a stream ever waits this long


def buffer_message(site: Site) -> Service:
    inner, protocol, observed = site.inner(), site.protocol, site.stage.observed
    idempotent = site.stage.planned.idempotent if site.traffic is not Traffic.SIDE else []

    async def read(call: Call, patience_s: float | None) -> bytes | None:
        upload = call.request.upload
        assert isinstance(upload, LiveUpload)
        if observed:
            return await upload.only_piece(patience_s)
        try:
            with Timeout(give_up_at(call.context)):
                return await upload.only_piece(patience_s)
        except TimeoutError:
            raise upload_stalled(upload.size) from None

    async def buffered(call: Call) -> Reply:
        request, context = call.request.with_headers(call.request.headers), call.context
        is_listed = protocol.is_listed(request.method, request.route, idempotent)
        if context.is_session:
            request.repeatable = True  # nothing is sent until one attempt has won
        elif context.is_unary or is_listed:
            if (message := await read(call, None if context.is_unary else _END_FOLLOWS_S)) is not None:
                request.body = Body(message)
                protocol.read_message(request)
                request.repeatable |= is_listed
            elif context.is_unary:
                raise Rejected(400, "invalid_message", "The request ended with no message.")
        call.trace.read_at = now()
        return await inner(call.with_request(request))

    return buffered if site.wire is WireProtocol.GRPC else inner
