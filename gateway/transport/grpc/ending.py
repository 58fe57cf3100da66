"""Reads how a gRPC call ended, and tells the upstream's own status from one that the library made up."""

from typing import Any

import grpc

from gateway.core import Reply, now
from gateway.core.failures import DeadlineExceeded, Shed, UpstreamFailed
from gateway.core.grpc import Code, as_headers, http_status, status_trailers
from gateway.core.timers import PRECISION_S
from gateway.transport.grpc.channels import Channel

Rpc = Any  # a call of grpc.aio, whose four classes share no type that has all of its methods


async def ending_of(rpc: Rpc, channel: Channel, timeout_at: float) -> Reply:
    """Waits for a call's status, message and trailers, and returns them as a reply with no body. Raises Failure."""
    status: grpc.StatusCode = await rpc.code()
    code, message = Code(status.value[0]), await rpc.details() or ""
    trailers = as_headers(await rpc.trailing_metadata())
    # A server that gives up at its grpc-timeout may only reset the stream.
    if code in (Code.DEADLINE_EXCEEDED, Code.CANCELLED) and now() >= timeout_at - 2 * PRECISION_S:
        raise DeadlineExceeded
    is_too_large = "CLIENT: Received message larger" in message and f"vs. {channel.max_message_bytes})" in message
    if code is Code.RESOURCE_EXHAUSTED and is_too_large:
        cause = (
            f"The upstream's answer is larger than {channel.max_message_bytes >> 20} MB, the plan's limits.buffer_mb."
        )
        raise Shed("buffers_full", cause, None, sent=True)
    if code is Code.UNAVAILABLE and not trailers and not channel.is_ready:
        raise UpstreamFailed("upstream_closed", "The upstream closed the connection before it had answered.")
    return Reply(http_status(code, message), [], trailers=trailers + status_trailers(code, message))
