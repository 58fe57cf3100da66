"""One generation call on one replica: its cap, and what its answer teaches about that replica's pace."""

from collections.abc import Mapping

from gateway.core.bodies.body import MAX_PARSED_BYTES, parse
from gateway.core.call import LEAST_USEFUL_S, Call, Replica
from gateway.core.clock import now
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.forecast.forecast import assembles
from gateway.forecast.pace import Paces
from gateway.forecast.pace_meter import PaceMeter
from gateway.forecast.samples import Workload
from gateway.plan.compile import GenerationSpec
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.request import Generation

_MOST_TOKENS = 1 << 31  # a larger limit is a way to say that there is none
_ANSWER_ROOM = 64  # tokens for a few sentences after a thinking budget has been spent


class Job:
    def __init__(self, call: Call, request: Generation, spec: GenerationSpec, paces: Mapping[Replica, Paces]) -> None:
        assert call.replica is not None and call.output is not None
        self.output = call.output
        self.output.token_limit = limit if 0 < (limit := request.own_limit or 0) < _MOST_TOKENS else None
        self.call = call
        self.request = request
        self.spec = spec
        self.replica = call.replica
        self.pace = paces[call.replica].of(request.model)
        self.quirks = self.pace.quirks
        self._switches = request.thinking_switches
        self.work = Workload(call.replica.load, request.prompt_bytes)
        self.sent_at = now()
        self.is_near_context_end = False

    @property
    def may_cut(self) -> bool:
        return self.spec.may_cut and self.request.is_plain_text

    @property
    def may_assemble(self) -> bool:
        # Until a pace is known there is no cap, and only a cut can hold the deadline.
        left_s, guess = self.call.deadline_at - now(), self.spec.guess
        saves_cpu = self.call.saves_cpu and self.pace.cautious_cap(now(), left_s, self.work, guess) is not None
        return assembles(self.spec, self.request, saves_cpu=saves_cpu) and self.quirks.assembling.is_over(now())

    @property
    def is_last_call(self) -> bool:
        """Whether the request still offers tools, although `last_call_ms` has told the model to call none."""
        return self.request.has_tools and self.call.trace.has_decided("last_call")

    @property
    def has_time_to_repeat(self) -> bool:
        """Whether the time left is as long as this try has taken."""
        return self.call.deadline_at - now() >= now() - self.sent_at

    def start_again(self) -> None:
        """Forgets a try whose output will not be used."""
        self.output.refused_with = None
        if self.output.first_token_at is not None:
            self.output.first_token_at, self.output.has_tokens, self.output.is_thinking = None, False, False
            self.call.branch.on_relapse()

    def cap(self, *, sees_tokens: bool) -> int | None:
        request, pace, left_s = self.request, self.pace, self.call.deadline_at - now()
        may_cap = self.spec.may_cap and request.can_cap and self.quirks.capping.is_over(now())
        if not may_cap or left_s < LEAST_USEFUL_S:
            return None
        estimate = pace.generous_cap if sees_tokens and not pace.is_in_doubt else pace.cautious_cap
        cap = estimate(now(), left_s, self.work, self.spec.guess)
        if cap is None:
            return None
        cap = max(cap, self.spec.fewest_tokens, request.lowest_cap)
        cap = max(cap, request.thinking_budget + min(cap, _ANSWER_ROOM))
        if request.own_limit is None and pace.default_limit.forbids(now(), cap, can_cut=sees_tokens):
            return None
        return cap if request.capped(cap) is not None else None

    def stopped_at(self, cap: int, answer: Answer) -> bool:
        """A request may state a lower limit in another field too, which this server may or may not read."""
        own_limit = self.request.own_limit
        return answer.reached(cap) and (own_limit is None or own_limit > cap or answer.longest > own_limit)

    def may_end(self, answer: Answer) -> bool:
        """Whether a stream that the server has closed here is over, and has not broken off."""
        if answer.may_end_here or answer.requires_last_event or not answer.pieces or self.quirks.gives_reasons:
            return answer.may_end_here
        # It breaks off, or never gives a finish reason. Its events may show which; otherwise a second time does.
        has_before, self.quirks.has_ended_without_reason = self.quirks.has_ended_without_reason, True
        return answer.may_omit_reason or has_before

    def new_answer(self) -> Answer:
        answer = self.request.new_answer()
        answer.starts_in_thought = self.quirks.starts_in_thought(now(), self._switches)
        return answer

    def new_meter(self, answer: Answer) -> PaceMeter:
        return PaceMeter(self.pace, self.work, self.sent_at, answer.choices, self.output.on_pace)

    def learn_from_stream(self, answer: Answer, meter: PaceMeter, cap: int | None) -> None:
        output = self.output
        output.s_per_token = meter.finish(answer.counted_tokens)
        output.tokens = meter.tokens if answer.counted_tokens is None else answer.counted_tokens
        output.prompt_tokens = answer.counted_prompt_tokens
        self.quirks.gives_reasons |= answer.finished and answer.is_understood
        if not self.request.streams_each_token and self.request.streamed and answer.finished:
            output.tokens = answer.tokens(cap)
            self.pace.saw_whole(now(), self.work, output.tokens, now() - self.sent_at, capped=cap is not None)
        self._learn_habits(answer, cap)

    def learn_from_whole(self, reply: Reply, cap: int | None) -> Answer | None:
        """None if the reply is not an answer that can be read."""
        readable = reply.stream is None and len(reply.body) <= MAX_PARSED_BYTES and not h.is_compressed(reply.headers)
        if not readable or reply.status != 200:
            return None
        in_thought = self.quirks.starts_in_thought(now(), self._switches)
        answer = self.request.answer_in(parse(reply.body), starts_in_thought=in_thought)
        if answer is not None and answer.error is None:
            tokens = self.output.tokens = answer.tokens(cap)
            self.output.prompt_tokens = answer.counted_prompt_tokens
            capped = cap is not None and answer.reached(cap)
            self.pace.saw_whole(now(), self.work, tokens // answer.choices, now() - self.sent_at, capped=capped)
            self._learn_habits(answer, cap)
        return answer

    def _learn_habits(self, answer: Answer, cap: int | None) -> None:
        traits = self.replica.traits
        self.quirks.finishes_early |= answer.resumed
        if (in_thought := answer.started_in_thought) is not None:
            self.quirks.saw_start(now(), self._switches, in_thought=in_thought)
        limit = min(cap or _MOST_TOKENS, self.output.token_limit or _MOST_TOKENS)
        if answer.choices == 1 and (answer.counted_tokens or 0) > limit:
            traits.ignored_limits |= self.request.ignored_limits(answer.longest, cap)
        traits.ignores_tool_choice |= answer.has_tool_call and self.is_last_call
        self._learn_default(answer, cap)

    def _learn_default(self, answer: Answer, cap: int | None) -> None:
        default_limit = self.pace.default_limit
        if not self.request.can_cap or self.request.own_limit is not None or self.is_near_context_end:
            return
        if cap is not None:
            if answer.hit_limit or not answer.finished:
                default_limit.saw_cap_used()
        elif answer.hit_limit:
            default_limit.saw_stop_at_limit(now(), answer.longest)
        elif answer.pieces:
            default_limit.saw_no_limit(now(), answer.longest, had_more=not answer.finished)
