"""Finds the server that has stored what a call names, such as the response that it follows up.

A server that does not know an id has done nothing, so it is safe to ask the next. That needs no state between gateways.
"""

from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import quote

from gateway.core import Attempt, Call, Classification, Outcome, Replica, Reply, Service
from gateway.core.bodies.body import Body
from gateway.core.call import settled, unwrap
from gateway.core.failures import Failure
from gateway.core.http import headers as h
from gateway.layers.site import Site
from gateway.plan.compile import RouteSpec
from gateway.upstreams.membership import Membership


async def ask_replicas_until_found(inner: Service, call: Call, members: Membership, among: list[Replica]) -> Reply:
    stored_id = call.request.stored_id or ""
    tries = ((inner, call.with_attempt(Attempt(each))) for each in members.likely_to_have(stored_id, among))
    return await _ask_until_found(tries, first_has_it=members.stored_on.get(stored_id) in among)


async def _ask_until_found(tries: Iterable[tuple[Service, Call]], *, first_has_it: bool = False) -> Reply:
    """Tries each in turn. If none knows the id, the answer is that of one which was busy or failed, if any."""
    denials, setbacks = list[Reply](), list[Reply | Failure]()
    for position, (service, call) in enumerate(tries):
        result, is_home = await settled(service, call), first_has_it and not position
        if isinstance(result, Reply) and _does_not_know(result, call.request.stored_id or ""):
            denials.append(result)
        elif (isinstance(result, Failure) and not result.sent) or (_may_ask_the_next(call, result) and not is_home):
            setbacks.append(result)
        else:
            return unwrap(result)
    return unwrap([*setbacks, *denials][0])


def _may_ask_the_next(call: Call, result: Reply | Failure) -> bool:
    """Whether resending is safe. A failed write may have been done, but one refused for overload was not."""
    is_refused = result.classification is Classification.OVERLOADED
    if isinstance(result, Reply):
        return is_refused and result.stream is None
    return result.outcome is Outcome.ERROR and (call.request.repeatable or is_refused)


def _does_not_know(reply: Reply, stored_id: str) -> bool:
    """Whether the server does not know the id. vLLM and SGLang say 404, and OpenAI's own API 400."""
    return reply.stream is None and (reply.status == 404 or (reply.status == 400 and stored_id.encode() in reply.body))


def _storing_routes(site: Site) -> list[RouteSpec]:
    """The fallback upstreams, each of which stores the responses that it writes."""
    is_asked = site.route is site.stage.routes[0] and site.upstream.kind == "openai" and not site.stage.observed
    return [route for route in site.stage.routes[1:] if is_asked and not route.repeat]


def find_stored_response(site: Site) -> Service:
    """Lets a side call about a stored response reach the fallback upstreams too.

    A response is all that a fallback upstream can have stored for a caller. Its files, say, are not theirs to reach.
    """
    sides = [site.inner(route=route) for route in (site.route, *_storing_routes(site))]

    async def asked(call: Call) -> Reply:
        if call.request.stored_id is None or f"/responses/{call.request.stored_id}" not in call.request.route:
            return await sides[0](call)
        return await _ask_until_found((side, call) for side in sides)

    return asked if len(sides) > 1 else sides[0]


def follow_stored_response(site: Site) -> Service:
    """Sends a follow-up to the fallback upstream that wrote the response which it follows."""
    services = [site.inner(), *(_if_it_has_it(replace(site, route=route)) for route in _storing_routes(site))]

    async def followed(call: Call) -> Reply:
        if call.request.stored_id is None:
            return await services[0](call)
        return await _ask_until_found((each, call) for each in services)

    return followed if len(services) > 1 else services[0]


def _if_it_has_it(site: Site) -> Service:
    """Looks the response up first: a server that stores nothing may take a follow-up for a new conversation."""
    inner, side = site.inner(), site.direct(site.replica_set)

    async def checked(call: Call) -> Reply:
        request = call.request
        path = f"{request.path.rstrip('/')}/{quote(request.stored_id or '', safe='')}"
        headers = h.without(request.headers, (h.CONTENT_TYPE, h.CONTENT_ENCODING))
        lookup = replace(request, method="GET", path=path, headers=headers, body=Body(b""))
        if isinstance(found := await settled(side, call.with_request(lookup)), Reply):
            found.close(Outcome.OK)
        if found.status != 200:
            return Reply(404, [])
        call.trace.decide("fallback", "the response that it follows up came from a fallback upstream")
        reply = await inner(call)
        reply.is_fallback = True
        return reply

    return checked
