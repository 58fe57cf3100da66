"""Keeps callers away from operator routes, and side calls out of the stage's budget."""

from gateway.core.call import Call, Service
from gateway.core.failures import Rejected
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.plan.schema.plan import Upstream
from gateway.protocols import paths
from gateway.protocols.http.protocol import HttpProtocol, Role

_REASONS = {
    Role.OPERATOR: "is not a known inference, data or status route, so it may control the server",
    Role.DESTRUCTIVE: "deletes data for good, and would do so with the plan's own key",
}


def dispatch(stage: Service, side: Service, protocol: HttpProtocol, upstream: Upstream, side_call_s: float) -> Service:
    refused = (Role.OPERATOR, Role.DESTRUCTIVE) if upstream.has_credentials else (Role.OPERATOR,)

    def checked_role(method: str, route: str) -> Role:
        role, climbs = protocol.role(method, route), paths.climbs(route)
        if (climbs or role in refused) and not paths.matches(method, route, upstream.allow):
            code, why = ("path_climbs", "climbs with `..`") if climbs else ("operator_route", _REASONS[role])
            raise _refusal(code, method, route, why)
        return role

    async def dispatched(call: Call) -> Reply:
        role = checked_role(call.method, call.route)
        if call.path != call.route and checked_role(call.method, paths.literal_route_of(call.path)) is not role:
            role = Role.SIDE
        if role is Role.STAGE and not h.is_preflight(call.method, call.headers):
            return await stage(call)
        call.trace.is_side_call = True
        call.trace.allowance_s = side_call_s
        return await side(call._replace(deadline_at=call.trace.started_at + side_call_s))

    return dispatched


def keep_models_loaded(inner: Service, protocol: HttpProtocol, allow: list[str]) -> Service:
    """For the operator's requests that only their body tells from inference."""

    async def checked(call: Call) -> Reply:
        if paths.matches(call.method, call.route, allow):
            return await inner(call)
        if protocol.only_manages_models(call):
            raise _refusal("operator_route", call.method, call.route, "has no prompt, so it loads or unloads the model")
        if not call.trace.observed and (edited := protocol.without_unloading(call)) is not None:
            call.trace.decide("keep_loaded", "its keep_alive would unload the model for every caller")
            call = edited
        return await inner(call)

    return checked


def _refusal(code: str, method: str, route: str, why: str) -> Rejected:
    return Rejected(403, code, f"{method} {route[:200]} {why}. To forward it, list it under the upstream's `allow`.")
