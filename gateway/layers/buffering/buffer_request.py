"""Reads a request's body under the deadline if the gateway may edit it, or if it is small. Any other flows through."""

import zlib

from gateway.core.bodies.body import MAX_PARSED_BYTES, Body, parse_editable
from gateway.core.bodies.chunks import Chunks, Data, paced
from gateway.core.bodies.compression import decompress
from gateway.core.bodies.json_members import read_members
from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, upload_stalled
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.core.timers import Timeout
from gateway.protocols import paths
from gateway.protocols.http import forms
from gateway.protocols.http.protocol import HttpProtocol

# With no time left, a fallback still needs the body to answer in the shape that was asked for.
_NO_TIME_S = 0.002
_WAIT_WITH_NO_TIME_S = 0.025
_QUICK_BYTES = 64 << 10  # a body that is here and no larger is not worth a timer


def intake(inner: Service, protocol: HttpProtocol, idempotent: list[str], *, names_model: bool) -> Service:
    """`names_model`: the plan replaces the model, so the body is needed whatever the protocol."""

    def needs_content(call: Call) -> bool:
        if call.trace.observed:
            return protocol.has_sequences
        if protocol.wants_whole_body(call):
            return protocol.reads_requests or names_model
        return names_model and forms.is_form(call.headers)

    async def read(call: Call) -> Call:
        upload, is_needed = call.upload, needs_content(call)
        if upload.declared_size is None and not (is_needed or protocol.wants_whole_body(call)):
            return call
        raw: Data | None = await upload.whole(MAX_PARSED_BYTES)
        if raw is None and not is_needed:
            call.trace.decide("unread", "a body over 1 MB is forwarded as it arrives")
            return call
        content = raw = await upload.all_chunks() if raw is None else raw
        if h.is_compressed(call.headers):
            content = await _decompressed(call, raw) if is_needed else b""
        document = None  # it is parsed later, if at all
        if is_needed and (text := protocol.json_part(call.headers, content)):
            document = parse_editable(text, strictly=True) if isinstance(text, bytes) else None
            document = await read_members(text) if document is None else document
        body = Body(raw, document, content)
        return call._replace(body=body, sequence=protocol.sequence(call.headers, body))

    async def read_in_time(call: Call) -> Call:
        give_up_at = now() + _WAIT_WITH_NO_TIME_S if call.trace.allowance_s < _NO_TIME_S else call.deadline_at
        try:
            async with Timeout(give_up_at):
                return await read(call)
        except TimeoutError:
            if not call.upload.complete:
                raise upload_stalled(call.upload.size) from None
            return call  # it is all here, but there was no time to read it; nor is there any to send it

    async def taken_in(call: Call) -> Reply:
        trace, upload = call.trace, call.upload
        is_quick = upload.complete and upload.size <= _QUICK_BYTES and not h.is_compressed(call.headers)
        call = await (read if is_quick or trace.observed else read_in_time)(call)
        trace.read_at = now()
        # A chunked upload that flows through may be live, such as speech, and have no end in sight.
        can_resend = call.body is not None or upload.declared_size is not None
        repeatable = can_resend and (protocol.is_repeatable(call) or paths.matches(call.method, call.route, idempotent))
        stored_id = protocol.stored_id(call) if can_resend else None
        return await inner(call._replace(repeatable=repeatable, stored_id=stored_id))

    return taken_in


async def _decompressed(call: Call, raw: Data) -> Data:
    """Empty if it is neither gzip nor deflate. Raises Failure past the limits on bodies."""
    if bytes(raw[:64]).lstrip().startswith(b"{"):  # some clients put their charset in Content-Encoding
        return raw
    parts = []
    try:
        async for part in paced(decompress(raw)):
            call.upload.count_decompressed(len(part))
            parts.append(part)
    except (zlib.error, Failure) as error:
        if isinstance(error, Failure) and not call.trace.observed:
            raise
        call.trace.decide("unread", "its body could not be decompressed")
        return b""
    content = Chunks(parts)
    return content if len(content) > MAX_PARSED_BYTES else bytes(content)
