"""The fallback steps that take no time: `cache`, `static` and `skip`."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.core.call import Call, Traits
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply, json_reply
from gateway.layers.caching.cache import StageCache
from gateway.plan.schema.mechanisms import Static
from gateway.protocols.http.protocol import HttpProtocol
from gateway.protocols.notes import STATIC, with_note


class LocalFallback(NamedTuple):
    action: str
    outcome: Outcome
    answer: Callable[[Call], Reply | None]  # None if it has nothing for this call
    is_apology: bool = False


def cached(stage_cache: StageCache) -> LocalFallback:
    return LocalFallback("cache", Outcome.CACHED, lambda call: stage_cache.answer(call, fresh=False))


def skip(protocol: HttpProtocol, traits: Traits) -> LocalFallback:
    return LocalFallback("skip", Outcome.SKIPPED, lambda call: protocol.neutral_answer(call, traits))


def static(protocol: HttpProtocol, planned: Static) -> LocalFallback:
    is_error = planned.status >= 400

    def answer(call: Call) -> Reply | None:
        request = None if is_error else protocol.generation(call)
        if planned.text is None:
            reply = json_reply(planned.document) if request is None else request.reply_with(planned.document)
        elif is_error:
            reply = protocol.error(call.route, planned.status, "static_fallback", planned.text)
            reply.body = with_note(reply.body, STATIC)
        else:
            reply = protocol.text_answer(call, planned.text)
        if reply is not None:
            reply.status = planned.status
        return reply

    return LocalFallback("static", Outcome.STATIC, answer, is_apology=planned.text is not None or is_error)
