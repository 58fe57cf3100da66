"""One generation on one replica: the cap that fits its time, and what its answer teaches about that replica."""

from collections.abc import Mapping

from gateway.core import MIN_USEFUL_S, Attempt, Call, Outcome, Replica, Reply, now
from gateway.core.bodies.body import MAX_PARSED_BYTES, parse
from gateway.core.http import headers as h
from gateway.forecast.forecast import assembles
from gateway.forecast.pace import Paces
from gateway.forecast.pace_meter import PaceMeter
from gateway.forecast.samples import Workload
from gateway.plan.compile import GenerationSpec
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.request import Generation

_MAX_TOKENS = 1 << 31  # a larger limit is a way to say that there is none
_ANSWER_ROOM = 64  # chosen: tokens for a few sentences after a thinking budget has been spent


class GenerationAttempt(Attempt):
    """An attempt and the gateway's edits to it. If the server refuses it, it is sent again with fewer edits."""

    def __init__(
        self, call: Call, generation: Generation, spec: GenerationSpec, paces: Mapping[Replica, Paces]
    ) -> None:
        chosen = call.attempt
        super().__init__(chosen.replica, chosen.url, chosen.tls, chosen.output, reads_tokens=True)
        self.request, self.context, self.trace, self.spec = call.request, call.context, call.trace, spec
        self.generation = generation.for_server(self.replica.traits)
        self.output.token_limit = limit if 0 < (limit := self.generation.own_limit or 0) < _MAX_TOKENS else None
        self.pace = paces[self.replica].of(generation.model)
        self.quirks, self._switches = self.pace.quirks, generation.thinking_switches
        self.work, self.sent_at = Workload(self.replica.load, generation.prompt_bytes), now()
        # The gateway's edits, and what it has found while taking them back.
        self.cap: int | None = None
        self.streams = False  # on the caller's behalf
        self.ran_out_of_time = False  # the deadline ended its stream
        self.is_near_context_end = self.suspects_stream = self.has_crashed = False

    @property
    def is_edited(self) -> bool:
        return self.streams or self.cap is not None

    def can_cut(self, answer: Answer) -> bool:
        """Whether the answer so far is of use to the caller by itself."""
        return self.spec.may_cut and answer.has_text and not answer.has_tool_call and self.generation.is_plain_text

    @property
    def may_assemble(self) -> bool:
        # Until a pace is known there is no cap, and only a cut can hold the deadline.
        left_s, guess = self.context.deadline_at - now(), self.spec.guess
        saves_cpu = self.context.saves_cpu and self.pace.cautious_cap(now(), left_s, self.work, guess) is not None
        return assembles(self.spec, self.generation, saves_cpu=saves_cpu) and self.quirks.assembling.is_over(now())

    def breaks_last_call(self, answer: Answer) -> bool:
        """Whether the model has called a tool, although `last_call_ms` has told it to call none."""
        return answer.has_tool_call and self.generation.has_tools and self.context.is_last_call

    @property
    def has_time_to_repeat(self) -> bool:
        """Whether the time left is as long as this try has taken."""
        return self.context.deadline_at - now() >= now() - self.sent_at

    def log_as_unused(self, outcome: Outcome) -> None:
        """Notes in the log that the stream was of no use, although the server may have ended it well."""
        if (record := self.output.record) is not None:
            record.error = record.error or str(outcome)

    def choose_cap(self, *, sees_tokens: bool) -> int | None:
        generation, pace, left_s = self.generation, self.pace, self.context.deadline_at - now()
        may_cap = self.spec.may_cap and generation.can_cap and self.quirks.capping.is_over(now())
        if not may_cap or left_s < MIN_USEFUL_S:
            return None
        estimate = pace.generous_cap if sees_tokens and not pace.is_in_doubt else pace.cautious_cap
        cap = estimate(now(), left_s, self.work, self.spec.guess)
        if cap is None:
            return None
        cap = max(cap, self.spec.fewest_tokens, generation.lowest_cap)
        cap = max(cap, generation.thinking_budget + min(cap, _ANSWER_ROOM))
        if generation.own_limit is None and pace.default_limit.forbids(now(), cap, can_cut=sees_tokens):
            return None
        return cap if generation.capped(cap) is not None else None

    def stopped_at_cap(self, answer: Answer) -> bool:
        """Whether the cap ended the answer, and not a lower limit that the request states in another field."""
        if (cap := self.cap) is None or not answer.reached(cap):
            return False
        own_limit = self.generation.own_limit
        return own_limit is None or own_limit > cap or answer.longest > own_limit

    def has_finished(self, answer: Answer) -> bool:
        """Whether a finish reason has come that can be trusted. Some servers put one on every chunk."""
        return answer.finished and not (answer.resumed or self.quirks.finishes_early)

    def may_end(self, answer: Answer) -> bool:
        """Whether a stream that the server has closed here is over, and has not broken off."""
        if answer.may_end_here or answer.requires_last_event or not answer.pieces or self.quirks.gives_reasons:
            return answer.may_end_here
        # It breaks off, or never gives a finish reason. Its events may show which; otherwise a second time does.
        has_before, self.quirks.has_ended_without_reason = self.quirks.has_ended_without_reason, True
        return answer.may_omit_reason or has_before

    def new_answer(self) -> Answer:
        answer = self.generation.new_answer()
        answer.starts_in_thought = self.quirks.starts_in_thought(now(), self._switches)
        answer.note = dict(self.output.note)
        return answer

    def learn_from_stream(self, answer: Answer, meter: PaceMeter) -> None:
        output, cap = self.output, self.cap
        output.s_per_token = meter.finish(answer.counted_tokens)
        output.tokens = meter.tokens if answer.counted_tokens is None else answer.counted_tokens
        output.prompt_tokens = answer.counted_prompt_tokens
        self.quirks.gives_reasons |= answer.finished and answer.is_understood
        if not self.generation.streams_each_token and self.generation.streamed and answer.finished:
            output.tokens = answer.tokens(cap)
            self.pace.saw_whole(now(), self.work, output.tokens, now() - self.sent_at, capped=cap is not None)
        self._note_lengths(answer)
        self._learn_quirks(answer)

    def learn_from_whole(self, reply: Reply) -> Answer | None:
        """Reads an unstreamed answer and learns from it. Returns None if it cannot be read."""
        readable = reply.stream is None and len(reply.body) <= MAX_PARSED_BYTES and not h.is_compressed(reply.headers)
        if not readable or reply.status != 200:
            return None
        cap, in_thought = self.cap, self.quirks.starts_in_thought(now(), self._switches)
        answer = self.generation.answer_in(parse(reply.body), starts_in_thought=in_thought)
        if answer is not None and answer.error is None:
            tokens = self.output.tokens = answer.tokens(cap)
            self.output.prompt_tokens = answer.counted_prompt_tokens
            capped = cap is not None and answer.reached(cap)
            self.pace.saw_whole(now(), self.work, tokens // answer.choices, now() - self.sent_at, capped=capped)
            self._note_lengths(answer)
            self._learn_quirks(answer)
        return answer

    def _note_lengths(self, answer: Answer) -> None:
        output = self.output
        output.text_tokens = round((output.tokens or 0) * answer.text_pieces / max(answer.pieces, 1))
        is_at_limit = answer.hit_limit or (self.cap is not None and answer.reached(self.cap))
        output.is_finished = answer.finished and not is_at_limit and answer.error is None

    def _learn_quirks(self, answer: Answer) -> None:
        traits, cap = self.replica.traits, self.cap
        self.quirks.finishes_early |= answer.resumed
        if (in_thought := answer.started_in_thought) is not None:
            self.quirks.saw_start(now(), self._switches, in_thought=in_thought)
        limit = min(cap or _MAX_TOKENS, self.output.token_limit or _MAX_TOKENS)
        if answer.choices == 1 and (answer.counted_tokens or 0) > limit:
            traits.ignored_limits |= self.generation.ignored_limits(answer.longest, cap)
        traits.ignores_tool_choice |= self.breaks_last_call(answer)
        self._learn_default(answer)

    def _learn_default(self, answer: Answer) -> None:
        default_limit = self.pace.default_limit
        if not self.generation.can_cap or self.generation.own_limit is not None or self.is_near_context_end:
            return
        if self.cap is not None:
            if answer.hit_limit or not answer.finished:
                default_limit.saw_cap_used()
        elif answer.hit_limit:
            default_limit.saw_stop_at_limit(now(), answer.longest)
        elif answer.pieces:
            default_limit.saw_no_limit(now(), answer.longest, had_more=not answer.finished)
