"""Tells the server a call's priority and time in its own fields, in place of whatever the caller put there."""

from gateway.core import Call, Reply, Service, now
from gateway.layers.site import Site


def forward(site: Site) -> Service:
    inner, protocol, fields = site.inner(), site.protocol, site.upstream.forward

    async def forwarded(call: Call) -> Reply:
        priority = call.context.priority if "priority" in fields else None
        left_s = call.context.deadline_at - now() if "timeout" in fields else None
        return await inner(call.with_request(protocol.forwarded(call.request, priority, left_s, call.trace)))

    return forwarded if fields else inner
