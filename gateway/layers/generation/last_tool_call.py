"""`last_call_ms`: stops an agent from starting a tool call whose result would come too late to use."""

from gateway.core import Attempt, Call, Replica, Reply, Service, now
from gateway.layers.site import Site


class CalledATool(Exception):
    """The model has called a tool, although `tool_choice` was `none`."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica


def last_call(site: Site) -> Service:
    inner, protocol, last_call_ms = site.inner(), site.protocol, site.stage.planned.last_call_ms
    if last_call_ms is None:
        return inner

    async def edited(call: Call) -> Reply:
        left_ms = (call.context.started_at + call.context.remaining_s - now()) * 1000
        generation = protocol.generation(call.request) if left_ms < last_call_ms else None
        if generation is not None and (document := generation.without_tool_calls()) is not None:
            call.trace.decide("last_call", f"{left_ms:.0f} ms left is below last_call_ms ({last_call_ms:g})")
            call.context.is_last_call = True
            call = call.with_request(call.request.with_document(document))
        return await inner(call)

    return edited


def drop_tools(site: Site) -> Service:
    """Takes the tools out of a last call, for a server that ignores `tool_choice`."""
    inner, protocol, traits = site.inner(), site.protocol, site.replica_set.resolved.traits

    async def checked(call: Call) -> Reply:
        if not call.context.is_last_call or (generation := protocol.generation(call.request)) is None:
            return await inner(call)
        if not traits.ignores_tool_choice:
            try:
                return await inner(call)
            except CalledATool as called:
                call.branch.restarted()
                call = call.with_attempt(Attempt(called.replica))  # which has the prompt in its cache
        call.trace.decide("drop_tools", "this upstream ignores tool_choice")
        return await inner(call.with_request(call.request.with_document(generation.without_tools())))

    return inner if site.stage.planned.last_call_ms is None else checked
