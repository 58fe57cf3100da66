"""On a guarded stage, refuses any request whose answer could hold text that the guard cannot read."""

from gateway.core import Call, Reply, Service, now
from gateway.core.failures import Rejected
from gateway.layers.site import Site


def refuse_unreadable(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol

    def why_not(call: Call) -> str | None:
        request, context = call.request, call.context
        if context.is_session:
            return "a WebSocket's frames"
        if context.is_side_call or (generation := protocol.generation(request)) is None:
            return None if protocol.shows_no_text(request) else f"the answer to {request.method} {request.route[:200]}"
        if not generation.readable:  # with no time left, its body may not have been read, and nothing is sent
            return "the answer to a request that is not valid JSON" if context.has_time(now()) else None
        key = generation.asks_beyond_text
        return key and f"what `{key}` asks for"

    async def readable(call: Call) -> Reply:
        if what := why_not(call):
            raise cannot_check(what)
        return await inner(call)

    return inner if site.stage.planned.guard is None or site.stage.observed else readable


def cannot_check(what: str) -> Rejected:
    return Rejected(400, "cannot_guard", f"Its guard cannot check {what}. Send that to a stage with no guard.")
