"""Lets an answer leave only when the safety stage has passed its text, whichever upstream or cache it comes from."""

from gateway.core import Call, Outcome, Reply, Service
from gateway.core.bodies.body import MAX_PARSED_BYTES
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.http import headers as h
from gateway.core.reply import ClosedOnError
from gateway.layers.caching.cache import StageCache
from gateway.layers.call_stage import stage_caller
from gateway.layers.generation.events import EventStream
from gateway.layers.guard.checks import Checks
from gateway.layers.guard.look_ahead import LookAhead
from gateway.layers.guard.passages import Passage, Passages
from gateway.layers.guard.stream import GuardedStream
from gateway.layers.guard.unreadable import cannot_check
from gateway.layers.resilience.race import Race
from gateway.layers.site import Site
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.generation.request import Generation
from gateway.protocols.generation.texts import users_turn
from gateway.protocols.http.protocol import HttpProtocol


def guard(site: Site) -> Service:
    inner, protocol, planned = site.inner(), site.protocol, site.stage.planned.guard
    if planned is None:
        return inner
    ask, needs_prompt = stage_caller(site, planned.stage), planned.input or planned.sends_prompt
    stage_cache = None if site.stage.planned.caching is None else StageCache(site)

    def refusal(generation: Generation, checks: Checks) -> Reply:
        whole = generation.compose(planned.refusal, "content_filter") | {NOTE_KEY: checks.note_objection()}
        reply = generation.reply_with(whole)
        assert reply is not None  # a request of unknown shape has been refused
        reply.outcome = Outcome.FILTERED
        return reply

    async def checked(call: Call, generation: Generation, checks: Checks) -> Reply:
        reply = await _answer(inner, call, generation, checks)
        if isinstance(reply, Failure):
            reply.answer = reply.answer and await _checked_error(call, protocol, reply.answer, checks)
            raise reply.copy()
        if reply is None:
            return refusal(generation, checks)
        if reply.outcome in (Outcome.STATIC, Outcome.SKIPPED):  # the operator's own words
            return reply
        if reply.is_error:
            return await _checked_error(call, protocol, reply, checks)
        with ClosedOnError(reply):
            if isinstance(reply.stream, EventStream):
                reply.stream = events = GuardedStream(call, reply, reply.stream, checks, planned.refusal)
                has_passed = await events.begin()
            else:
                has_passed = await _whole_passes(reply, generation, checks)
        if not has_passed:
            reply.close(Outcome.FILTERED)
            return refusal(generation, checks)
        if stage_cache is not None:
            stage_cache.keep_when_whole(call.context, reply)
        return reply

    async def guarded(call: Call) -> Reply:
        if (generation := protocol.generation(call.request)) is None:
            return await inner(call)
        if (prompt := users_turn(generation.document) if needs_prompt else "") is None and planned.input:
            raise cannot_check("a prompt of token ids or embeddings, or one of over 1 MB with its images")
        checks, reply = Checks(call, planned, ask, prompt or ""), None
        call.context.is_guarded = True
        try:
            reply = await checked(call, generation, checks)
            return reply
        finally:
            if reply is None or not isinstance(reply.stream, GuardedStream):
                checks.close()

    return guarded


async def _answer(inner: Service, call: Call, generation: Generation, checks: Checks) -> Reply | Failure | None:
    """The unchecked result, or None if the prompt or an early piece has met an objection meanwhile."""

    def stop_if_settled() -> None:
        if checks.has_stopped:
            race.drop_all_but(None)
            race.changed.set()

    async with Race() as race:
        checks.on_verdict, call.context.look_ahead = stop_if_settled, LookAhead(generation, checks)
        try:
            own = race.start(inner, call)
            reply = await race.until()
        finally:
            checks.on_verdict = call.context.look_ahead = None
    if reply is not None or checks.objection is not None:
        return reply
    if own.failure is None:
        raise checks.take_failure()
    return own.failure


async def _whole_passes(reply: Reply, generation: Generation, checks: Checks) -> bool:
    """Raises Failure if there is no verdict."""
    if not _is_readable(reply):
        reply.close(Outcome.CANCELLED)
        raise UpstreamFailed("upstream_invalid", "The guard cannot read an answer that is compressed or over 1 MB.")
    (passages := Passages(generation)).read(reply.body)
    if await checks.pass_all(passages):
        checks.note_first_text()
        return True
    if checks.objection is None:
        raise checks.take_failure()
    return False


async def _checked_error(call: Call, protocol: HttpProtocol, error: Reply, checks: Checks) -> Reply:
    """An error may quote what the model wrote, as llama-server's does when it cannot parse a tool call."""
    with ClosedOnError(error):
        if _is_readable(error) and await checks.pass_all([Passage(error.body.decode(errors="replace"), is_json=True)]):
            return error
    error.close(error.outcome)
    cause = f"The upstream answered {error.status}. Its message is withheld, since it has not passed the guard."
    withheld = protocol.error(call.request.route, error.status, "upstream_error", cause)
    withheld.headers += [pair for pair in error.headers if pair[0] == b"retry-after"]
    return withheld


def _is_readable(reply: Reply) -> bool:
    return reply.stream is None and len(reply.body) <= MAX_PARSED_BYTES and not h.is_compressed(reply.headers)
