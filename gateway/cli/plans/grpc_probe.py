"""Asks a port whether it speaks gRPC and what it is, for `init` and `check --live`."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

from gateway.core import Attempt, Call, Replica, Reply, Request, WireProtocol, grpc, now
from gateway.core.attempt import Pems
from gateway.core.bodies.body import Body
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.plan.checks.grpc import has_extra
from gateway.transport import Transport

# For each kind, a method that takes an empty message and that only its servers have.
TELLING_METHODS = {"triton": "/inference.GRPCInferenceService/ServerMetadata", "qdrant": "/qdrant.Qdrant/HealthCheck"}

# The library makes up a status for any other HTTP/2 answer, such as UNIMPLEMENTED for Chroma's 404.
_NOT_GRPC = re.compile("Received http2 header with status|Stream removed|content-type", re.IGNORECASE)
_PATIENCE_S = 5.0  # chosen: far longer than a healthy server takes over these methods


async def ask(replica: Replica, method: str, pems: Pems | None = None, headers: Mapping[str, str] = {}) -> Reply | str:
    """Calls the method as the gateway would. Returns its answer, or why there was none."""
    fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    request = Request("POST", method, method, "", fields, Upload(0), body=Body(b""))
    call = Call.of_gateway(request, now() + _PATIENCE_S, WireProtocol.GRPC)
    attempt, transport = Attempt(replica, replica.grpc_url + method, pems=pems), Transport()
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                reply = await transport(call.with_attempt(attempt))
            is_grpc = not _NOT_GRPC.search(grpc.message_in(reply.trailers))
            return reply if is_grpc else "It speaks HTTP/2, but did not answer as a gRPC server."
        return f"No answer came within {_PATIENCE_S:g} s."
    except Failure as failure:
        return failure.cause
    finally:
        await transport.close()


async def kind_at(url: str) -> str | None:
    """The kind of the gRPC server at a URL. None if there is none, or if the extra `grpc` is not installed."""
    if not has_extra():
        return None
    replica = Replica("", url, grpc_url=url)
    answers = await asyncio.gather(*(ask(replica, method) for method in TELLING_METHODS.values()))
    replies = {kind: each for kind, each in zip(TELLING_METHODS, answers, strict=True) if isinstance(each, Reply)}
    known = (kind for kind, reply in replies.items() if grpc.code_in(reply.trailers) is grpc.Code.OK)
    return next(known, "grpc") if replies else None
