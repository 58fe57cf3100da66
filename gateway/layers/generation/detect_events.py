"""Recognises a token stream by its first bytes, since servers and proxies put all kinds of content type on one."""

from gateway.core import Call, Reply, Service
from gateway.core.http import headers as h
from gateway.core.reply import ClosedOnError
from gateway.layers.site import Site
from gateway.protocols.framing import Framing

_MAX_PEEKED_BYTES = 4096  # chosen: more than a first event takes


def detect_events(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol

    async def detected(call: Call) -> Reply:
        reply = await inner(call)
        if call.attempt.reads_tokens and reply.status == 200 and not h.is_compressed(reply.headers):
            framing = protocol.framing(call.request.route)
            is_labelled = h.media_type(reply.headers) == framing.media_type
            is_certain = is_labelled and h.first(reply.headers, h.CONTENT_LENGTH) is None
            reply.is_token_stream = is_certain or await _peek(reply, framing)
        return reply

    return detected if protocol.generates else inner


async def _peek(reply: Reply, framing: Framing) -> bool:
    """Whether the body begins like a token stream. What it reads stays in the reply's body."""
    with ClosedOnError(reply):
        while (found := framing.begins(reply.body[:_MAX_PEEKED_BYTES])) is None:
            if reply.stream is None or len(reply.body) >= _MAX_PEEKED_BYTES:
                return False
            if chunk := await reply.stream.read():
                reply.body += chunk
            else:
                reply.stream = None
    return found
