"""Sends the fitted request, and takes the gateway's edits back if they may be what went wrong."""

import math
from collections.abc import Mapping

from gateway.core.call import Call, Replica, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, TimedOut, Unexplained, UpstreamFailed, outcome_of
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.forecast.pace import Paces
from gateway.layers.generation.assemble import assemble
from gateway.layers.generation.attempt import Job
from gateway.layers.generation.decode import Relay
from gateway.layers.generation.failures import CalledATool, NotUnderstood
from gateway.layers.generation.whole import judge_whole
from gateway.plan.compile import GenerationSpec
from gateway.protocols.generation.request import Generation
from gateway.protocols.http.protocol import HttpProtocol

_REFUSALS = (400, 413, 422)
_CRASHES = (500, 501)  # how a simple server refuses what it has not implemented


def generate(inner: Service, protocol: HttpProtocol, spec: GenerationSpec, paces: Mapping[Replica, Paces]) -> Service:
    async def generated(call: Call) -> Reply:
        request = protocol.generation(call)
        if request is None:
            return await inner(call)
        job = Job(call, request, spec, paces)
        if not (job.replica.traits.ignores_tool_choice and job.is_last_call):
            try:
                return await _Tries(inner, job).reply()
            except CalledATool:
                job.start_again()
            except TimedOut as failure:
                if failure.fault is Fault.UPSTREAM and not job.output.has_tokens and request.can_cap:
                    job.pace.saw_nothing_in_time()
                raise
        call.trace.decide("drop_tools", "this upstream ignores tool_choice")
        return await generated(call.with_document(request.without_tools()))

    return generated


class _Tries:
    """One call on one replica. Its edits are taken back one by one, down to the request as it came."""

    def __init__(self, inner: Service, job: Job) -> None:
        self._inner, self._job = inner, job
        self._streams = job.may_assemble  # on the caller's behalf
        self._cap = job.cap(sees_tokens=self._streams or job.request.streams_each_token)
        self._suspects_stream = self._has_crashed = False
        self._second_best: Reply | None = None
        if self._streams:  # this caller sees nothing until the end, so all of the wait is charged
            job.call.trace.until_first_token = False

    async def reply(self) -> Reply:
        job = self._job
        while True:
            try:
                reply = await self._try()
            except Failure as failure:
                if not self._edits_after(failure):
                    self._learn(was_accepted=isinstance(failure, TimedOut) and failure.sent, status=failure.status)
                    if self._second_best is None:
                        raise
                    return self._settle(self._second_best)
            else:
                if not (reply.status in _REFUSALS and self._is_edited):
                    self._learn(was_accepted=reply.status == 200, status=reply.status)
                    return reply
                reply.close(Outcome.ERROR)
                self._take_one_back(f"The upstream answered {reply.status}.")
            if self._second_best is None:  # with one, it keeps its place in a race
                job.start_again()

    def _settle(self, second_best: Reply) -> Reply:
        self._job.call.trace.decide("restore", "asking again failed, so the assembled answer stands")
        self._job.output.is_storable = False
        return second_best

    @property
    def _is_edited(self) -> bool:
        return self._streams or self._cap is not None

    def _edits_after(self, failure: Failure) -> bool:
        """Decides what the next try keeps. False if no edit can be to blame, and there is none."""
        job, is_before_tokens = self._job, not self._job.output.has_tokens
        if not (self._is_edited and isinstance(failure, UpstreamFailed) and failure.fault is Fault.UPSTREAM):
            return False
        if isinstance(failure, NotUnderstood):
            if self._streams and failure.is_habit:
                job.quirks.assembling.saw_failure(now())
            self._second_best, job.output.is_storable = failure.second_best, True
            # Only a cap can save an answer that has just been seen to be too long for the time left.
            is_too_long = not job.has_time_to_repeat or (job.output.tokens or 0) >= (self._cap or math.inf)
            self._take_all_back(failure.cause, keeps_a_cap=self._streams and is_too_long)
        elif not (is_before_tokens and job.call.repeatable and job.quirks.asking_again.is_over(now())):
            return False
        elif isinstance(failure, Unexplained):
            self._has_crashed = failure.status in _CRASHES
            self._take_one_back(failure.cause)
        elif failure.status in _CRASHES and self._streams and not job.pace.has_streamed:
            self._suspects_stream = self._has_crashed = True
            self._take_all_back(failure.cause, keeps_a_cap=False)
        else:
            return False
        return True

    def _take_one_back(self, cause: str) -> None:
        """The cap first: usually prompt plus cap exceeds the context, in words that differ with every release."""
        if self._cap is not None:
            self._job.call.trace.decide("uncap", cause)
            self._cap, self._job.is_near_context_end = None, True
        else:
            self._suspects_stream = not self._job.pace.has_streamed
            self._take_all_back(cause, keeps_a_cap=self._suspects_stream)

    def _take_all_back(self, cause: str, *, keeps_a_cap: bool) -> None:
        self._job.call.trace.decide("unstream" if self._streams else "uncap", cause)
        self._streams, self._cap = False, self._job.cap(sees_tokens=False) if keeps_a_cap else None

    def _learn(self, *, was_accepted: bool, status: int) -> None:
        if was_accepted and self._suspects_stream:
            self._job.quirks.assembling.saw_failure(now())
        elif self._has_crashed and status in _CRASHES:  # it is failing anyway, and should not get every call twice
            self._job.quirks.asking_again.saw_failure(now())

    async def _try(self) -> Reply:
        job, cap, request = self._job, self._cap, self._job.request
        call = _edited(job.call, request, cap, streams=self._streams)
        job.sent_at, job.output.token_cap = now(), cap
        job.output.is_whole_text = call.hides_first_token
        if cap is not None:
            call.trace.decide("cap", f"a limit of {cap} tokens, with {(call.deadline_at - now()) * 1000:.0f} ms left")
        reply = await self._inner(call)
        try:
            if not reply.has_events:
                return judge_whole(job, reply, cap, asked_for_stream=self._streams)
            if request.streamed or not request.knows_shape:
                return await Relay(job, reply, cap).begun()
            return await assemble(job, Relay(job, reply, cap), can_ask_again=self._streams)
        except BaseException as error:
            reply.close(outcome_of(error))
            raise


def _edited(call: Call, request: Generation, cap: int | None, *, streams: bool) -> Call:
    document = None if cap is None else request.capped(cap)
    if streams:
        document = request.streaming(document or request.document)
    if document is not None:
        call = call.with_document(document)
    return call._replace(
        headers=h.replaced(call.headers, b"accept-encoding", b"identity"),
        reads_tokens=True,
        hides_first_token=not (streams or request.streams_each_token),
    )
