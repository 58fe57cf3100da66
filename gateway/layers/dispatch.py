"""Keeps callers away from operator routes, and side calls out of the stage's budget."""

from gateway.core import headers as h
from gateway.core.call import Call, Service
from gateway.core.failures import Rejected
from gateway.core.reply import Reply
from gateway.dialects import paths
from gateway.dialects.http import Dialect, Role


def dispatch(stage: Service, side: Service, dialect: Dialect, allow: list[str], side_call_s: float) -> Service:
    async def dispatched(call: Call) -> Reply:
        role, climbs = dialect.role(call.method, call.route), paths.climbs(call.route)
        if (climbs or role is Role.OPERATOR) and not paths.matches(call.route, allow):
            code = "path_climbs" if climbs else "operator_route"
            why = (
                "climbs with `..`"
                if climbs
                else "is not a known inference or status route, so it may control the server"
            )
            fix = "To forward it, list it under the upstream's `allow`."
            raise Rejected(403, code, f"{call.method} {call.route[:200]} {why}. {fix}")
        if role is Role.STAGE and not h.is_preflight(call.method, call.headers):
            return await stage(call)
        call.trace.is_side_call = True
        call.trace.allowance_s = side_call_s
        return await side(call._replace(deadline_at=call.trace.started_at + side_call_s))

    return dispatched
