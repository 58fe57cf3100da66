"""Recognises a token stream by its first bytes, since servers and proxies put all kinds of content type on one."""

from gateway.core.call import Call, Service
from gateway.core.failures import outcome_of
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.protocols.framing import Framing
from gateway.protocols.http.protocol import HttpProtocol

_MOST_PEEKED_BYTES = 4096


def detect_events(inner: Service, protocol: HttpProtocol) -> Service:
    async def detected(call: Call) -> Reply:
        reply = await inner(call)
        if call.reads_tokens and reply.status == 200 and not h.is_compressed(reply.headers):
            framing = protocol.framing(call.route)
            is_labelled = h.media_type(reply.headers) == framing.media_type
            is_certain = is_labelled and h.first(reply.headers, h.CONTENT_LENGTH) is None
            reply.has_events = is_certain or await _peek(reply, framing)
        return reply

    return detected


async def _peek(reply: Reply, framing: Framing) -> bool:
    """What it reads stays in the reply's body."""
    try:
        while (found := framing.begins(reply.body[:_MOST_PEEKED_BYTES])) is None:
            if reply.stream is None or len(reply.body) >= _MOST_PEEKED_BYTES:
                return False
            if chunk := await reply.stream.read():
                reply.body += chunk
            else:
                reply.stream = None
    except BaseException as error:
        reply.close(outcome_of(error))
        raise
    return found
