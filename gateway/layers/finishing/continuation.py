"""Goes on with a broken stream on another replica, from the text so far. The caller sees one answer."""

import asyncio
import math
from dataclasses import replace

from gateway.core import MIN_USEFUL_S, Branch, Call, Classification, Outcome, Reply, Service, now
from gateway.core.bodies.body import Document
from gateway.core.failures import Failure, Stalled, TimedOut, UpstreamFailed
from gateway.core.timers import PRECISION_S, Timer
from gateway.layers.finishing.transcript import Transcript
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.layers.site import Site
from gateway.protocols.generation.answer import Answer, Usage
from gateway.protocols.generation.continuation import new_text, prefix_of
from gateway.protocols.generation.edits import TEMPLATE_WITHOUT_THINKING, merged

_MAX_CONTINUATIONS = 2  # chosen: a request that makes replicas crash must not be taken to all of them
_BROKEN = ("upstream_closed", "upstream_broke_off")


def continue_streams(site: Site) -> Service:
    inner, protocol, members = site.inner(), site.protocol, site.replica_set.members
    if site.route.generation.finish is None or not protocol.generates:
        return inner

    async def continued(call: Call) -> Reply:
        generation = protocol.generation(call.request)
        if generation is None or not (generation.is_one_text and call.request.repeatable):
            return await inner(call)
        try:
            reply = await inner(call)
        except UpstreamFailed as failure:
            is_free_to_move = len(members.replicas) > 1 and call.chosen is None and call.context.has_time(now())
            if failure.code not in _BROKEN or not is_free_to_move:
                raise
            call.trace.decide("continue", f"{failure.cause} Nothing had been written.")
            reply = None
        reply = reply or await inner(call.with_branch(Branch(call.branch, "retry")))
        if isinstance(reply.stream, EventStream) and not reply.stream.is_over:
            reply.stream = _Continued(call, reply, reply.stream, site, inner)
        return reply

    return continued


class _Continued(Step):
    """Passes the first replica's events on as they are. A later one's text is written out in the first one's form."""

    def __init__(self, call: Call, reply: Reply, source: EventStream, site: Site, inner: Service) -> None:
        self._site, self._inner, self._sent = site, inner, Transcript(source.attempt)
        self._own: Answer | None = None  # from the first break on
        self._later: Reply | None = None
        self._shown, self._before, self._count = "", Usage(0, 0, is_counted=True), 0
        self._opening: asyncio.Timeout | None = None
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
        return self._own or self.source.answer

    def transform(self, events: list[Event]) -> list[Event]:
        return self._sent.add(events) if self._own is None else self._translated(self._own)

    async def advance(self) -> None:
        self._waiting_since = now()
        try:
            await self.source.advance()
            if self.source.is_over and self._has_given_up():
                raise UpstreamFailed("upstream_error", "The upstream gave up on its answer.")
            self.is_over = self.source.is_over
            self.ready += self.transform(self.source.take())
            return
        except Failure as failure:
            self.attempt.ran_out_of_time |= isinstance(failure, TimedOut)
            if not (is_break := isinstance(failure, UpstreamFailed | Stalled)) or not self._may_continue():
                raise
            broke = failure.copy()
        finally:
            self._waiting_since = math.inf
        assert is_break
        await self._continue(broke)

    def _has_given_up(self) -> bool:
        """Whether the stream has ended in an error that is to be raised. The first replica's may reach the caller."""
        answer = self.source.answer
        is_servers = (answer.error_status or 500) >= 500
        return answer.error is not None and (self._own is not None or (is_servers and self._may_continue()))

    def _may_continue(self) -> bool:
        sent, context = self._sent.read(), self.call.context
        need_s = max(self._site.forecast.need_s(self.call) or 0, MIN_USEFUL_S)
        has_time = context.until_first_token or context.deadline_at - now() >= need_s
        is_text = not (sent.has_tool_call or sent.garbled or sent.finished) and sent.text_length == len(sent.text)
        may_try = self._count < _MAX_CONTINUATIONS and self._aborted is None
        return may_try and has_time and is_text and self._request_for(sent) is not None

    def _request_for(self, sent: Answer) -> Document | None:
        generation = self.attempt.generation
        if not (prefix := prefix_of(sent.text)):
            return generation.streaming(generation.document)
        if (document := generation.continued(prefix)) is None:
            return None
        if sent.pieces > sent.text_pieces and sent.has_text:  # it has done its thinking
            document = merged(document, TEMPLATE_WITHOUT_THINKING)
        return generation.streaming(document)

    async def _continue(self, broke: Failure) -> None:
        self._end_source(broke.outcome)
        self.source.take()
        own = self._own = self._sent.read()
        self._before = own.final_usage = own.usage(round(own.pieces * self.attempt.pace.tokens_per_piece))
        self._shown, self._count = own.text, self._count + 1
        self.reply.outcome, self.reply.error_status, self.reply.classification = Outcome.OK, None, Classification.OK
        if (limit := self.attempt.generation.own_limit) is not None and self._before.tokens >= limit:
            self.ready.append(Event(own.end(self._before), is_final=True))
            self.is_over = True
            return
        self.call.trace.decide("continue", f"{broke.cause} It had written {self._before.tokens} tokens.")
        try:
            self._later = reply = await self._open(own)
        except Failure as failure:
            self.call.trace.decide("no_continue", failure.cause)
            raise (failure if isinstance(failure, TimedOut) else broke).copy() from None
        finally:
            self.call.trace.output = self.attempt.output
        self._close_source = reply.close
        if not isinstance(reply.stream, EventStream):
            self.call.trace.decide("no_continue", f"The upstream answered {reply.status}, and not with a stream.")
            raise broke.copy()
        self.source = reply.stream
        own.note = self.attempt.output.note = own.note | {"continued": self._count}
        self.is_over = self.source.is_over
        self.ready += self.transform(self.source.take())

    async def _open(self, own: Answer) -> Reply:
        call, context, first = self.call, self.call.context, self.attempt
        request = call.request.with_document(self._request_for(own) or {})
        if own.text and (limit := first.generation.own_limit) is not None:
            generation = self._site.protocol.generation(request)
            assert generation is not None
            request = request.with_document(generation.after(self._before.tokens, limit))
        # With `until: first_token` the deadline has passed, and this first token gets as long as that one had.
        deadline_at = now() + context.allowance_s if context.until_first_token else context.deadline_at
        context = replace(context, deadline_at=deadline_at, continued_from=first.output.first_token_at or now())
        try:
            async with asyncio.timeout(None) as self._opening:
                return await self._inner(Call(request, context, call.trace, Branch(call.branch, "retry").detached()))
        except TimeoutError:
            assert self._aborted is not None
            raise self._aborted.copy() from None
        finally:
            self._opening = None

    def _translated(self, own: Answer) -> list[Event]:
        """The events that add the later replica's new text, and end the answer when that does."""
        self.source.catch_up()
        later = self.source.answer
        text = new_text(self._shown, later.text, is_over=self.source.is_over)
        if text is None or later.has_tool_call or later.garbled or later.is_filtered:
            self.is_over, self._count = False, _MAX_CONTINUATIONS
            self.call.trace.decide("no_continue", "what the next replica wrote does not go on from the text so far")
            raise UpstreamFailed("upstream_broke_off", "The upstream broke off its answer, and none went on with it.")
        said = own.say(text[own.text_length - len(self._shown) :])
        events = [Event(said, EventKind.TOKENS, text_end=own.text_length)] if said else []
        if self.source.is_over:
            usage = self._add_usage(own)
            if self._later is not None and self._later.outcome is Outcome.PARTIAL:
                self.reply.outcome, own.note = Outcome.PARTIAL, own.note | {"cut": "cap"}
            events.append(Event(own.end(usage, at_limit=later.hit_limit), is_final=True))
        return events

    def _add_usage(self, own: Answer) -> Usage:
        """The next replica counts the text so far as prompt, and its own tokens from zero."""
        before, later = self._before, self.source.answer.usage(self.source.attempt.output.tokens or 0)
        prompt_tokens = before.prompt_tokens
        if later.is_counted and not before.is_counted and later.prompt_tokens > before.tokens:
            prompt_tokens = later.prompt_tokens - before.tokens
        usage = Usage(before.tokens + later.tokens, prompt_tokens, before.is_counted and later.is_counted)
        own.final_usage, self.attempt.output.tokens, self.attempt.output.prompt_tokens = usage, *usage[:2]
        return usage

    def _end_source(self, outcome: Outcome) -> None:
        """Ends the replica's part, so that the balancer learns how it went and its load is released."""
        self.source.stop(outcome)
        self._close_source(outcome)
        if self._own is not None and self._later is not None:
            self._add_usage(self._own)
            self._later = None

    def stop(self, outcome: Outcome) -> None:
        if self._own is None:
            super().stop(outcome)
        else:
            self._end_source(outcome)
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
        self._close_source(outcome)

    @property
    def has_said_all(self) -> bool:
        return super().has_said_all and (self._own is None or self.is_over)
