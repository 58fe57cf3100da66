"""Writes a later replica's text out as more of the answer that the first replica began."""

from typing import NamedTuple

from gateway.core import Call, Outcome, Reply
from gateway.core.failures import Failure, UpstreamFailed
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.protocols.generation.answer import Answer, Usage
from gateway.protocols.generation.continuation import new_text


class Break(NamedTuple):
    """Where a stream broke."""

    failure: Failure
    answer: Answer  # as the caller has it
    usage: Usage


class Splice(Step):
    """Its events have the first replica's id and numbering, and none of the later one's own reach the caller."""

    def __init__(self, call: Call, reply: Reply, source: EventStream, broke: Break, *, goes_on: bool) -> None:
        """`reply` is the later replica's. Unless that `goes_on`, it has begun a new answer."""
        self._broke, self._shown, self._goes_on = broke, broke.answer.text, goes_on
        self.has_given_up = False
        super().__init__(call, reply, source)

    @property
    def answer(self) -> Answer:
        return self._broke.answer

    def transform(self, events: list[Event]) -> list[Event]:
        self.source.catch_up()
        answer, later, is_over = self.answer, self.source.answer, self.source.is_over
        if later.error is not None:
            raise UpstreamFailed("upstream_error", "The upstream gave up on its answer.")
        if (text := self._new_text(later)) is None:
            self.has_given_up = True
            self.call.trace.decide("no_continue", "what the next replica wrote does not go on from the text so far")
            raise self._broke.failure.copy()
        said = answer.say(text[answer.text_length - len(self._shown) :])
        spliced = [Event(said, EventKind.TOKENS, text_end=answer.text_length)] if said else []
        answer.note = answer.note | later.note
        if is_over:
            spliced.append(Event(answer.end(self.usage, "length" if later.hit_limit else "stop"), is_final=True))
        return spliced

    def _new_text(self, later: Answer) -> str | None:
        # One that started again has spent the caller's limit on text that was shown before.
        stopped_early = bool(self._shown) and later.hit_limit and self.reply.outcome is Outcome.OK and not self._goes_on
        if stopped_early or later.has_tool_call or later.garbled or later.is_filtered:
            return None
        return new_text(self._shown, later.text, goes_on=self._goes_on, is_over=self.source.is_over)

    @property
    def usage(self) -> Usage:
        """Of the whole answer. The later replica counts the text so far as prompt, and its own tokens from zero."""
        before, later = self._broke.usage, self.source.answer.usage(self.source.attempt.output.tokens or 0)
        if not self._goes_on:
            return Usage(max(later.tokens, before.tokens), before.prompt_tokens, is_counted=False)
        prompt_tokens = before.prompt_tokens
        if later.is_counted and not before.is_counted and later.prompt_tokens > before.tokens:
            prompt_tokens = later.prompt_tokens - before.tokens
        return Usage(before.tokens + later.tokens, prompt_tokens, before.is_counted and later.is_counted)

    def stop(self, outcome: Outcome) -> None:
        self.source.stop(outcome)
        self.is_over = True

    @property
    def has_said_all(self) -> bool:
        return self.is_over and not self.ready
