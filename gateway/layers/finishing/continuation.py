"""Goes on with a broken stream on another replica, from the text so far. The caller sees one answer."""

import asyncio
from collections.abc import MutableMapping
from dataclasses import replace

from cachetools import TTLCache

from gateway.core import MIN_USEFUL_S, Attempt, Branch, Call, Classification, Outcome, Reply, Service, now
from gateway.core.failures import Failure, Stalled, TimedOut, UpstreamFailed
from gateway.core.reply import Sink
from gateway.layers.finishing.splice import Break, Splice
from gateway.layers.finishing.transcript import Transcript
from gateway.layers.generation.events import Event, EventStream, Step
from gateway.layers.site import Site
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.continuation import PROBE, request_for_rest, surely_goes_on

_MAX_CONTINUATIONS = 2  # chosen: a request that makes replicas crash must not be taken to all of them
_PROBE_TOKENS = 2  # chosen: the first tells, and the second is for a server that starts with an empty one
_MAX_KNOWN, _KNOWN_FOR_S = 64, 3600.0  # a memory bound; and chosen: it changes only with the server or its template
_BROKEN = ("upstream_closed", "upstream_broke_off")

_Known = MutableMapping[tuple[type, str], bool]  # whether the upstream goes on from a text, by API and model


def continue_streams(site: Site) -> Service:
    inner, protocol, members = site.inner(), site.protocol, site.replica_set.members
    if site.route.generation.finish is None or not protocol.generates:
        return inner
    known: _Known = site.state("continues", lambda: TTLCache(_MAX_KNOWN, _KNOWN_FOR_S, now))

    async def begun(call: Call) -> Reply:
        """A replica that dies also breaks the calls whose prompts it was still reading."""
        try:
            return await inner(call)
        except UpstreamFailed as failure:
            is_free_to_move = len(members.replicas) > 1 and call.chosen is None and call.context.has_time(now())
            if failure.code not in _BROKEN or not is_free_to_move:
                raise
            call.trace.decide("continue", f"{failure.cause} Nothing had been written.")
        return await inner(call.with_branch(Branch(call.branch, "retry")))

    async def continued(call: Call) -> Reply:
        generation = protocol.generation(call.request)
        if generation is None or not (generation.is_one_text and call.request.repeatable):
            return await inner(call)
        reply = await begun(call)
        if isinstance(reply.stream, EventStream) and not reply.stream.is_over:
            reply.stream = _Continued(call, reply, reply.stream, site, inner, known)
        return reply

    return continued


class _Continued(Step):
    """Changes its source when that breaks. The reply and the attempt stay those of the first replica."""

    def __init__(
        self, call: Call, reply: Reply, source: EventStream, site: Site, inner: Service, known: _Known
    ) -> None:
        self._site, self._inner, self._known, self._sent = site, inner, known, Transcript(source.attempt)
        self._breaks = 0
        self._opening: asyncio.Timeout | None = None  # the wait for a later replica
        self._aborted: Failure | None = None
        super().__init__(call, reply, source)
        self._close_source = reply.detach()
        reply.on_close(self._end_source)

    @property
    def answer(self) -> Answer:
        return self._sent.read() if self._breaks else self.source.answer

    def transform(self, events: list[Event]) -> list[Event]:
        return events if self._breaks else self._sent.add(events)  # a splice writes into the transcript itself

    def bypass(self, sink: Sink) -> None:
        def pass_token(chunk: bytes) -> bool:
            if is_taken := sink(chunk):
                self._sent.add_token(chunk)
            return is_taken

        self.source.bypass(pass_token)

    async def advance(self) -> None:
        try:
            await self.source.advance()
        except Failure as failure:
            self.attempt.ran_out_of_time |= isinstance(failure, TimedOut)
            if not (isinstance(failure, UpstreamFailed | Stalled) and self._may_continue()):
                raise
            broke: Failure | None = failure.copy()
        else:
            broke = self._error_to_continue_after() if self.source.is_over else None
        if broke is not None:
            await self._continue(broke)
        self.is_over = self.source.is_over
        self.ready += self.transform(self.source.take())
        if self.is_over and isinstance(self.source, Splice):
            self.reply.outcome = self.source.reply.outcome
            self._end_source(Outcome.OK)

    def _error_to_continue_after(self) -> Failure | None:
        answer = self.source.answer
        is_broken = answer.error is not None and (answer.error_status or 500) >= 500 and self._may_continue()
        return UpstreamFailed("upstream_error", "The upstream gave up on its answer.") if is_broken else None

    def _may_continue(self) -> bool:
        forecast = self._site.forecasts.of(self.call.request)
        context, need_s = self.call.context, max(forecast.need_s(self.call) or 0, MIN_USEFUL_S)
        has_time = context.until_first_token or context.deadline_at - now() >= need_s
        has_given_up = self._aborted is not None or (isinstance(self.source, Splice) and self.source.has_given_up)
        may_try = has_time and self._breaks < _MAX_CONTINUATIONS and not has_given_up
        return may_try and request_for_rest(self.attempt.generation, self._sent.read()) is not None

    async def _continue(self, failure: Failure) -> None:
        """Makes a later replica the source, or raises Failure."""
        self.source.stop(failure.outcome)
        self._end_source(failure.outcome)
        self.source.take()  # it never reached the caller, and is written again
        answer, self._breaks = self._sent.read(), self._breaks + 1
        usage = answer.final_usage = answer.usage(round(answer.pieces * self.attempt.pace.tokens_per_piece))
        self.reply.outcome, self.reply.error_status, self.reply.classification = Outcome.OK, None, Classification.OK
        if (limit := self.attempt.generation.own_limit) is not None and usage.tokens >= limit:
            self.ready.append(Event(answer.end(usage), is_final=True))  # only its ending was lost
            return
        self.call.trace.decide("continue", f"{failure.cause} It had written {usage.tokens} tokens.")
        try:
            async with asyncio.timeout(None) as self._opening:
                later, events = await self._ask(answer, None if limit is None else limit - usage.tokens)
                self._close_source = later.close
                goes_on = await self._goes_on(answer, events)
        except TimeoutError:
            raise (self._aborted or failure).copy() from None
        except Failure as refusal:
            self.call.trace.decide("no_continue", refusal.cause)
            raise (refusal if isinstance(refusal, TimedOut) else failure).copy() from None
        finally:
            self._opening = None
        self.source = Splice(self.call, later, events, Break(failure, answer, usage), goes_on=goes_on)
        answer.note = self.attempt.output.note = answer.note | {"continued": self._breaks}

    async def _goes_on(self, answer: Answer, later: EventStream) -> bool:
        """Whether the later replica is going on from the text. Where its first token leaves doubt, a probe shows it."""
        generation, has_prefix = self.attempt.generation, bool(answer.text.strip())
        if not has_prefix or generation.always_continues or not later.answer.pieces:
            return True
        if not later.answer.text_length:  # it is thinking, so it has started again
            return False
        if (kind := (type(generation), generation.model)) not in self._known:
            if surely_goes_on(later.answer):
                return True
            reply, probe = await self._ask(answer, _PROBE_TOKENS, PROBE, Attempt(later.attempt.replica))
            reply.close(Outcome.CANCELLED)
            self._known[kind] = surely_goes_on(probe.answer)
        return self._known[kind]

    async def _ask(
        self, answer: Answer, tokens: int | None, text: str | None = None, chosen: Attempt | None = None
    ) -> tuple[Reply, EventStream]:
        """Asks for at most `tokens` more, and returns at the first of them."""
        call, context, output = self.call, self.call.context, self.attempt.output
        request = call.request.with_document(request_for_rest(self.attempt.generation, answer, text) or {})
        if tokens is not None and (rest := self._site.protocol.generation(request)) is not None:
            request = request.with_document(rest.limited_to(tokens))
        # With `until: first_token` the deadline has passed, and this first token gets as long as that one had.
        deadline_at = now() + context.allowance_s if context.until_first_token else context.deadline_at
        context = replace(context, deadline_at=deadline_at, continued_from=output.first_token_at or now())
        try:
            reply = await self._inner(
                Call(request, context, call.trace, Branch(call.branch, "retry").detached(), chosen)
            )
        finally:
            call.trace.output = output
        if not isinstance(reply.stream, EventStream):
            reply.close(Outcome.ERROR)
            raise UpstreamFailed("upstream_refused", f"The upstream answered {reply.status}, and not with a stream.")
        return reply, reply.stream

    def _end_source(self, outcome: Outcome) -> None:
        """Ends one replica's part, so that the balancer learns how it went and its load is released."""
        self._close_source(outcome)
        if isinstance(self.source, Splice):
            usage = self.source.answer.final_usage = self.source.usage
            self.attempt.output.tokens, self.attempt.output.prompt_tokens = usage.tokens, usage.prompt_tokens

    def stop(self, outcome: Outcome) -> None:
        super().stop(outcome)
        if self._breaks:
            self._end_source(outcome)

    def abort(self, failure: Failure) -> None:
        self._aborted = failure
        if self._opening is None:
            self.source.abort(failure)
        else:
            self._opening.reschedule(0)
