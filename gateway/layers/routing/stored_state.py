"""Finds the server that has stored what a call names, such as the response that it follows up.

A server that does not know an id has done nothing, so it is safe to ask the next. That needs no state between gateways.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote

from gateway.core.bodies.body import Body
from gateway.core.call import Call, Service
from gateway.core.failures import Failure
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply


class Spare(NamedTuple):
    """A fallback upstream, which stores the responses that it writes."""

    side: Service
    service: Service


async def ask_until_found(tries: Iterable[tuple[Service, Call]], *, first_has_it: bool = False) -> Reply:
    """If none knows the id, one that was busy or failed may be the one, and what it said is the answer."""
    denial: Reply | None = None
    setback: Reply | Failure | None = None
    for position, (service, call) in enumerate(tries):
        is_home = first_has_it and not position
        try:
            reply = await service(call)
        except Failure as failure:
            if failure.sent and (is_home or not _may_ask_the_next(call, failure)):
                raise
            setback = setback or failure
            continue
        if _does_not_know(reply, call.stored_id or ""):
            denial = denial or reply
        elif reply.status == 429 and reply.stream is None and not is_home:
            setback = setback or reply
        else:
            return reply
    if isinstance(answer := setback or denial, Failure):
        raise answer
    assert answer is not None
    return answer


def _may_ask_the_next(call: Call, failure: Failure) -> bool:
    """A write that failed may have been done, and replicas may share a store. One refused with 503 was not begun."""
    return failure.outcome is Outcome.ERROR and (call.repeatable or failure.status == 503)


def _does_not_know(reply: Reply, stored_id: str) -> bool:
    """vLLM and SGLang say 404, and OpenAI's own API 400."""
    return reply.stream is None and (reply.status == 404 or (reply.status == 400 and stored_id.encode() in reply.body))


def any_upstream(sides: Sequence[Service]) -> Service:
    """For side calls, which otherwise go only to the stage's own upstream, the first.

    A response is all that a fallback upstream can have stored for a caller. Its files, say, are not theirs to reach.
    """

    async def asked(call: Call) -> Reply:
        if call.stored_id is None or f"/responses/{call.stored_id}" not in call.route:
            return await sides[0](call)
        return await ask_until_found((side, call) for side in sides)

    return asked


def follow_to_spares(primary: Service, spares: Sequence[Spare]) -> Service:
    def if_it_has_it(spare: Spare) -> Service:
        """It is asked first, since a server that stores nothing may answer a follow-up as if it were a new talk."""

        async def checked(call: Call) -> Reply:
            path = f"{call.path.rstrip('/')}/{quote(call.stored_id or '', safe='')}"
            headers = h.without(call.headers, (h.CONTENT_TYPE, h.CONTENT_ENCODING))
            try:
                found = await spare.side(call._replace(method="GET", path=path, headers=headers, body=Body(b"")))
            except Failure:
                return Reply(404, [])
            found.close(Outcome.OK)
            if found.status != 200:
                return Reply(404, [])
            call.trace.decide("fallback", "the response that it follows up came from a fallback upstream")
            reply = await spare.service(call)
            reply.stand_in = Outcome.FALLBACK
            return reply

        return checked

    services = [primary, *map(if_it_has_it, spares)]

    async def followed(call: Call) -> Reply:
        return await (primary(call) if call.stored_id is None else ask_until_found((each, call) for each in services))

    return followed
