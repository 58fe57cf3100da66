"""Keeps callers away from operator routes, and side calls out of the stage's budget."""

import math

from gateway.core import Call, Reply, Service, WireProtocol
from gateway.core.failures import ErrorCode, Rejected
from gateway.core.http import headers as h
from gateway.layers.site import Site, Traffic
from gateway.protocols import ollama, paths
from gateway.protocols.http.protocol import Role

_REASONS = {
    Role.OPERATOR: "is not a known inference, data or status route, so it may control the server",
    Role.DESTRUCTIVE: "deletes data for good, and would do so with the plan's own key",
}


def dispatch(site: Site) -> Service:
    work, side, protocol, upstream = site.inner(), site.inner(traffic=Traffic.SIDE), site.protocol, site.upstream
    side_call_s = math.inf if site.stage.observed else site.shared.plan.limits.side_call_ms / 1000
    refused = (Role.OPERATOR, Role.DESTRUCTIVE) if upstream.has_credentials else (Role.OPERATOR,)

    def checked_role(method: str, route: str) -> Role:
        role, climbs = protocol.role(method, route), paths.climbs(route)
        if (climbs or role in refused) and not protocol.is_listed(method, route, upstream.allow):
            why = "climbs with `..`" if climbs else _REASONS[role]
            raise _refusal("path_climbs" if climbs else "operator_route", method, route, why)
        return role

    async def dispatched(call: Call) -> Reply:
        request, context = call.request, call.context
        role = checked_role(request.method, request.route)
        is_plain_path = request.path == request.route  # otherwise servers may read it in either way
        if not is_plain_path and checked_role(request.method, paths.literal_route_of(request.path)) is not role:
            role = Role.SIDE
        if context.wire is not WireProtocol.HTTP:
            context.is_unary = protocol.is_unary(request.route)
            context.is_session = context.wire is WireProtocol.WEBSOCKET or protocol.is_session(request.route)
            role = Role.STAGE if context.is_session else role
        if role is Role.STAGE and not h.is_preflight(request.method, request.headers):
            return await work(call)
        context.is_side_call, context.allowance_s = True, side_call_s
        context.deadline_at = context.started_at + side_call_s
        return await side(call)

    return dispatched


def keep_models_loaded(site: Site) -> Service:
    """Refuses or edits a request to Ollama whose body would load or unload a model."""
    inner, allow = site.inner(), site.upstream.allow

    async def checked(call: Call) -> Reply:
        request = call.request
        if not request.route.startswith("/api/") or paths.matches(request.method, request.route, allow):
            return await inner(call)
        if ollama.has_no_prompt(request):
            why = "has no prompt, so it loads or unloads the model"
            raise _refusal("operator_route", request.method, request.route, why)
        if not call.context.observed and (edited := ollama.without_unloading(request)) is not None:
            call.trace.decide("keep_loaded", "its keep_alive would unload the model for every caller")
            call = call.with_request(edited)
        return await inner(call)

    return checked if site.upstream.kind == "openai" else inner


def _refusal(code: ErrorCode, method: str, route: str, why: str) -> Rejected:
    return Rejected(403, code, f"{method} {route[:200]} {why}. To forward it, list it under the upstream's `allow`.")
