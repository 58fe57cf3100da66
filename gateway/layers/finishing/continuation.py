"""Goes on with a broken stream on another replica, from the text so far. The caller sees one answer."""

import asyncio
import math
from dataclasses import replace

from gateway.core import MIN_USEFUL_S, Branch, Call, Classification, Outcome, Reply, Request, Service, now
from gateway.core.failures import Failure, Stalled, TimedOut, UpstreamFailed
from gateway.core.timers import PRECISION_S, Timer
from gateway.layers.finishing.splice import NotContinued, Splice
from gateway.layers.finishing.transcript import Transcript
from gateway.layers.generation.events import Event, EventStream, Step
from gateway.layers.site import Site
from gateway.protocols.generation.answer import Answer, Usage
from gateway.protocols.generation.continuation import request_for_rest

_MAX_CONTINUATIONS = 2  # chosen: a request that makes replicas crash must not be taken to all of them
_BROKEN = ("upstream_closed", "upstream_broke_off")


def continue_streams(site: Site) -> Service:
    inner, protocol, members = site.inner(), site.protocol, site.replica_set.members
    if site.route.generation.finish is None or not protocol.generates:
        return inner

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
            reply.stream = _Continued(call, reply, reply.stream, site, inner)
        return reply

    return continued


class _Continued(Step):
    """Changes its source when that breaks. The reply and the attempt stay those of the first replica."""

    def __init__(self, call: Call, reply: Reply, source: EventStream, site: Site, inner: Service) -> None:
        self._site, self._inner, self._sent = site, inner, Transcript(source.attempt)
        self._breaks = 0
        self._opening: asyncio.Timeout | None = None  # the wait for a later replica's first token
        self._aborted: Failure | None = None
        self._timer: Timer | None = None
        self._waiting_since = math.inf
        super().__init__(call, reply, source)
        self._close_source = reply.detach()
        reply.on_close(self._close)
        if site.stage.timeouts.idle_s == math.inf and not self.attempt.generation.has_tools:  # a call may be buffered
            self._watch_silence()

    @property
    def answer(self) -> Answer:
        return self._sent.read() if self._breaks else self.source.answer

    def transform(self, events: list[Event]) -> list[Event]:
        return events if self._breaks else self._sent.add(events)

    async def advance(self) -> None:
        self._waiting_since = now()
        try:
            await self.source.advance()
        except Failure as failure:
            self.attempt.ran_out_of_time |= isinstance(failure, TimedOut)
            is_break = isinstance(failure, UpstreamFailed | Stalled) and not isinstance(failure, NotContinued)
            if not (is_break and self._may_continue()):
                raise
            broke: Failure | None = failure.copy()
        else:
            broke = self._error_to_continue_after() if self.source.is_over else None
        finally:
            self._waiting_since = math.inf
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
        sent, context = self._sent.read(), self.call.context
        need_s = max(self._site.forecast.need_s(self.call) or 0, MIN_USEFUL_S)
        has_time = context.until_first_token or context.deadline_at - now() >= need_s
        may_try = has_time and self._breaks < _MAX_CONTINUATIONS and self._aborted is None
        return may_try and request_for_rest(self.attempt.generation, sent) is not None

    async def _continue(self, broke: Failure) -> None:
        """Makes a later replica the source, or raises Failure."""
        self._end_source(broke.outcome)
        self.source.take()  # it never reached the caller, and is written again
        answer, output, self._breaks = self._sent.read(), self.attempt.output, self._breaks + 1
        usage = answer.final_usage = answer.usage(round(answer.pieces * self.attempt.pace.tokens_per_piece))
        self.reply.outcome, self.reply.error_status, self.reply.classification = Outcome.OK, None, Classification.OK
        if (limit := self.attempt.generation.own_limit) is not None and usage.tokens >= limit:
            self.ready.append(Event(answer.end(usage), is_final=True))  # only its ending was lost
            return
        self.call.trace.decide("continue", f"{broke.cause} It had written {usage.tokens} tokens.")
        try:
            later = await self._open(self._request(answer, usage))
        except Failure as failure:
            self.call.trace.decide("no_continue", failure.cause)
            raise (failure if isinstance(failure, TimedOut) else broke).copy() from None
        self._close_source = later.close
        if not isinstance(later.stream, EventStream):
            self.call.trace.decide("no_continue", f"The upstream answered {later.status}, and not with a stream.")
            raise broke.copy()
        answer.note = output.note = answer.note | {"continued": self._breaks}
        self.source = Splice(self.call, later, later.stream, answer, usage)

    def _request(self, answer: Answer, usage: Usage) -> Request:
        first = self.attempt.generation
        request = self.call.request.with_document(request_for_rest(first, answer) or {})
        if first.own_limit is None or (rest := self._site.protocol.generation(request)) is None:
            return request
        return request.with_document(rest.after(usage.tokens, first.own_limit))

    async def _open(self, request: Request) -> Reply:
        call, context, output = self.call, self.call.context, self.attempt.output
        # With `until: first_token` the deadline has passed, and this first token gets as long as that one had.
        deadline_at = now() + context.allowance_s if context.until_first_token else context.deadline_at
        context = replace(context, deadline_at=deadline_at, continued_from=output.first_token_at or now())
        try:
            async with asyncio.timeout(None) as self._opening:
                return await self._inner(Call(request, context, call.trace, Branch(call.branch, "retry").detached()))
        except TimeoutError:
            assert self._aborted is not None
            raise self._aborted.copy() from None
        finally:
            self._opening, call.trace.output = None, output

    def _end_source(self, outcome: Outcome) -> None:
        """Ends one replica's part, so that the balancer learns how it went and its load is released."""
        self.source.stop(outcome)
        self._close_source(outcome)
        if isinstance(self.source, Splice):
            usage = self.source.answer.final_usage = self.source.usage
            self.attempt.output.tokens, self.attempt.output.prompt_tokens = usage.tokens, usage.prompt_tokens

    def stop(self, outcome: Outcome) -> None:
        self._end_source(outcome) if self._breaks else super().stop(outcome)
        self.is_over = True

    def abort(self, failure: Failure) -> None:
        self._aborted = failure
        self.source.abort(failure) if self._opening is None else self._opening.reschedule(0)

    def _watch_silence(self) -> None:
        """With no `idle_ms`, moves a stream that the breaker would call stalled, if there is somewhere to move it."""
        gap_s = self._site.budget.thresholds.token_gap_s
        due_at = min(self._waiting_since, now()) + gap_s
        if now() >= due_at - PRECISION_S:
            due_at = now() + gap_s
            if len(self._site.replica_set.members.usable()) > 1 and self._may_continue():
                self.source.abort(Stalled("idle_exceeded", f"The upstream was silent for {gap_s * 1000:.0f} ms."))
        self._timer = Timer(due_at, self._watch_silence) if due_at < math.inf else None

    def _close(self, outcome: Outcome) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._end_source(outcome) if self._breaks else self._close_source(outcome)
