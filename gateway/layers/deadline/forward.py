"""Tells the server a call's priority and time in its own fields, in place of whatever the caller put there."""

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.reply import Reply
from gateway.protocols.http.protocol import HttpProtocol


def forward(inner: Service, protocol: HttpProtocol, *, priority: bool, timeout: bool) -> Service:
    async def forwarded(call: Call) -> Reply:
        left_s = call.deadline_at - now()
        return await inner(
            protocol.forwarded(call, call.trace.priority if priority else None, left_s if timeout else None)
        )

    return forwarded
