"""Reads a request's body under the deadline if the gateway may edit it, or if it is small. Any other flows through."""

import zlib

from gateway.core import Call, Context, Reply, Request, Service, WireProtocol, now
from gateway.core.bodies.body import MAX_PARSED_BYTES, Body, parse_editable
from gateway.core.bodies.chunks import Chunks, Data, paced
from gateway.core.bodies.compression import decompress
from gateway.core.bodies.json_members import read_members
from gateway.core.failures import Failure, upload_stalled
from gateway.core.http import headers as h
from gateway.core.timers import Timeout
from gateway.layers.site import Site, Traffic
from gateway.protocols.http import forms

# With no time left, a fallback still needs the body to answer in the shape that was asked for.
_NO_TIME_S, _WAIT_WITH_NO_TIME_S = 0.002, 0.025  # chosen: long enough for a body that follows its headers at once
_QUICK_BYTES = 64 << 10  # chosen: a body that is here and no larger is not worth a timer


def buffer_request(site: Site) -> Service:
    inner, protocol, observed = site.inner(), site.protocol, site.stage.observed
    is_work = site.traffic is not Traffic.SIDE
    idempotent = site.stage.planned.idempotent if is_work else []
    names_model = is_work and site.stage.planned.names_model  # then the body is needed, whatever the protocol
    chain = [each.members for route in site.stage.routes for each in site.shared.upstreams.by_upstream[route.upstream]]

    def needs_content(request: Request) -> bool:
        goes_by_model = any(members.models_differ for members in chain)
        if goes_by_model and (protocol.wants_whole_body(request) or forms.is_form(request.headers)):
            return True
        if observed:
            return protocol.has_sequences
        if protocol.wants_whole_body(request):
            return protocol.reads_requests or names_model
        return names_model and forms.is_form(request.headers)

    async def read(call: Call) -> Body | None:
        request, upload, is_needed = call.request, call.request.upload, needs_content(call.request)
        is_live = upload.declared_size is None and not (is_needed or protocol.wants_whole_body(request))
        if is_live or call.context.is_session:
            return None
        raw: Data | None = await upload.whole(MAX_PARSED_BYTES)
        if raw is None and not is_needed:
            call.trace.decide("unread", "a body over 1 MB is forwarded as it arrives")
            return None
        content = raw = await upload.all_chunks() if raw is None else raw
        if h.is_compressed(request.headers):
            content = await _decompressed(call, raw) if is_needed else b""
        document = None  # it is parsed later, if at all
        if is_needed and (text := protocol.json_part(request.headers, content)):
            document = parse_editable(text, strictly=True) if isinstance(text, bytes) else None
            document = await read_members(text) if document is None else document
        return Body(raw, document, content)

    async def read_in_time(call: Call) -> Body | None:
        upload = call.request.upload
        try:
            with Timeout(give_up_at(call.context)):
                return await read(call)
        except TimeoutError:
            if not upload.complete:
                raise upload_stalled(upload.size) from None
            return None  # it is all here, but there was no time to read it; nor is there any to send it

    async def buffered(call: Call) -> Reply:
        headers, upload = call.request.headers, call.request.upload
        is_quick = upload.complete and upload.size <= _QUICK_BYTES and not h.is_compressed(headers)
        body = call.request.body or await (read if is_quick or observed else read_in_time)(call)
        call.trace.read_at = now()
        request = call.request.with_headers(headers)  # a copy, which nobody else has seen yet
        request.body, request.operation = body, None
        request.sequence = protocol.sequence(headers, body) if body else None
        # A chunked upload that flows through may be live, such as speech, and have no end in sight.
        if body is not None or upload.declared_size is not None:
            is_listed = protocol.is_listed(request.method, request.route, idempotent)
            request.repeatable = is_listed or protocol.is_repeatable(request)
            request.stored_id = protocol.stored_id(request, is_side_call=not is_work)
        request.repeatable |= call.context.is_session  # nothing but the handshake is sent until one attempt has won
        return await inner(call.with_request(request))

    return inner if site.wire is WireProtocol.GRPC else buffered


def give_up_at(context: Context) -> float:
    """Until when to wait for a request's body."""
    return now() + _WAIT_WITH_NO_TIME_S if context.allowance_s < _NO_TIME_S else context.deadline_at


async def _decompressed(call: Call, raw: Data) -> Data:
    """The decompressed body; empty if it is neither gzip nor deflate. Raises Failure past the limits on bodies."""
    if bytes(raw[:64]).lstrip().startswith(b"{"):  # some clients put their charset in Content-Encoding
        return raw
    parts = []
    try:
        async for part in paced(decompress(raw)):
            call.request.upload.count_decompressed(len(part))
            parts.append(part)
    except (zlib.error, Failure) as error:
        if isinstance(error, Failure) and not call.context.observed:
            raise
        call.trace.decide("unread", "its body could not be decompressed")
        return b""
    content = Chunks(parts)
    return content if len(content) > MAX_PARSED_BYTES else bytes(content)
