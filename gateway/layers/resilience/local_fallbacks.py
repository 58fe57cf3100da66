"""The fallback steps that take no time: `cache`, `static` and `skip`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gateway.core import Call, Outcome, Reply, Request, json_reply
from gateway.core.trace import Action
from gateway.layers.caching.cache import StageCache
from gateway.layers.site import Site
from gateway.plan.schema.mechanisms import Static, Step
from gateway.protocols.budget_field import STATIC, with_note
from gateway.protocols.http.protocol import HttpProtocol


class LocalFallback(NamedTuple):
    action: Action
    outcome: Outcome
    answer: Callable[[Call], Reply | None]  # None if it has nothing for this call
    is_apology: bool = False


def local_fallback(site: Site, step: Step) -> LocalFallback | None:
    """Builds a step of the chain, or returns None for one that calls another upstream."""
    protocol, traits = site.protocol, site.replica_set.resolved.traits
    if step == "cache":
        return LocalFallback("cache", Outcome.CACHED, partial(StageCache(site).answer, fresh=False))
    if isinstance(step, str):
        return LocalFallback("skip", Outcome.SKIPPED, lambda call: protocol.neutral_answer(call.request, traits))
    if (static := step.static) is None:
        return None
    is_apology = static.text is not None or static.status >= 400
    return LocalFallback("static", Outcome.STATIC, lambda call: _static(protocol, static, call.request), is_apology)


def _static(protocol: HttpProtocol, planned: Static, request: Request) -> Reply | None:
    is_error = planned.status >= 400
    generation = None if is_error else protocol.generation(request)
    if planned.text is None:
        reply = json_reply(planned.document) if generation is None else generation.reply_with(planned.document)
    elif is_error:
        reply = protocol.error(request.route, planned.status, "static_fallback", planned.text)
        reply.body = with_note(reply.body, STATIC)
    else:
        reply = protocol.text_answer(request, planned.text)
    if reply is not None:
        reply.set_status(planned.status)
    return reply
