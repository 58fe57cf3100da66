"""The gateway's own requests to one replica, such as health checks."""

from gateway.core import Attempt, Call, Outcome, Replica, Reply, Request, Service, WireProtocol, now
from gateway.core.bodies.body import Body
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.core.http import headers as h


async def ask_replica(
    send: Service,
    replica: Replica,
    method: str,
    target: str,
    timeout_s: float,
    *,
    body: bytes = b"",
    wire: WireProtocol = WireProtocol.HTTP,
) -> Reply | None:
    """Returns its closed reply, or None if it gave none in time. A stream is read to its end, and not kept."""
    path, _, query = target.partition("?")
    headers = [(h.CONTENT_TYPE, b"application/json")] if body else []
    request = Request(method, path, path, query, headers, Upload(0), body=Body(body))
    call = Call.of_gateway(request, now() + timeout_s, wire)
    try:
        reply = await send(call.with_attempt(Attempt(replica)))
    except Failure as failure:
        return failure.answer
    try:
        while reply.stream is not None and await reply.stream.read():
            pass
    except Failure:
        return None
    finally:
        reply.close(Outcome.OK)
    return reply
