"""Where an upstream's replicas differ in their models, lists the models of all of them."""

import asyncio

from gateway.core import Attempt, Call, Outcome, Replica, Reply, Service, json_reply
from gateway.core.bodies.body import MAX_PARSED_BYTES, Document, parse
from gateway.core.failures import Failure
from gateway.layers.site import Site
from gateway.protocols.openai.model_list import union

_PATIENCE_S = 2.0  # as for a health check. One replica that hangs must not hide the others' models.


def list_all_models(site: Site) -> Service:
    inner, protocol, members = site.inner(), site.protocol, site.replica_set.members

    async def listing_of(call: Call, replica: Replica) -> Document | None:
        reply = None
        try:
            async with asyncio.timeout(_PATIENCE_S):
                reply = await inner(call.with_attempt(Attempt(replica)))
                while reply.stream and len(reply.body) <= MAX_PARSED_BYTES and (more := await reply.stream.read()):
                    reply.body += more  # observe mode does not hold an answer that states no length
        except (Failure, TimeoutError):
            return None
        finally:
            if reply is not None:
                reply.close(Outcome.OK)
        return parse(reply.body) if reply.status == 200 and len(reply.body) <= MAX_PARSED_BYTES else None

    async def listed(call: Call) -> Reply:
        if not (members.models_differ and protocol.lists_models(call.request)):
            return await inner(call)
        plain = call.with_request(call.request.asking_uncompressed())
        listings = list(
            filter(None, await asyncio.gather(*(listing_of(plain, each) for each in members.one_of_each())))
        )
        return json_reply(union(listings)) if listings else await inner(call)

    return listed
