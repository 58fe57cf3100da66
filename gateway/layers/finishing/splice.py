"""Writes a later replica's text out as more of the answer that the first replica began."""

from gateway.core import Call, Outcome, Reply
from gateway.core.failures import UpstreamFailed
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.protocols.generation.answer import Answer, Usage
from gateway.protocols.generation.continuation import new_text


class NotContinued(UpstreamFailed):
    """What a later replica wrote cannot be joined to the text so far."""

    def __init__(self) -> None:
        super().__init__("upstream_broke_off", "The upstream broke off its answer, and no replica went on with it.")


class Splice(Step):
    """Its events have the first replica's id and numbering, and none of the later one's own reach the caller."""

    def __init__(self, call: Call, reply: Reply, source: EventStream, begun: Answer, before: Usage) -> None:
        """`reply` is the later replica's. `begun` is the answer so far, and `before` its usage."""
        self._begun, self._shown, self._before = begun, begun.text, before
        super().__init__(call, reply, source)

    @property
    def answer(self) -> Answer:
        return self._begun

    def transform(self, events: list[Event]) -> list[Event]:
        self.source.catch_up()
        answer, later, is_over = self._begun, self.source.answer, self.source.is_over
        if later.error is not None:
            raise UpstreamFailed("upstream_error", "The upstream gave up on its answer.")
        text = new_text(self._shown, later.text, is_over=is_over)
        # One that started again has spent the caller's limit on text that was shown before.
        stopped_early = later.hit_limit and self.reply.outcome is Outcome.OK and self._shown.strip() in later.text
        if text is None or (stopped_early and self._shown) or later.has_tool_call or later.garbled or later.is_filtered:
            self.call.trace.decide("no_continue", "what the next replica wrote does not go on from the text so far")
            raise NotContinued
        said = answer.say(text[answer.text_length - len(self._shown) :])
        spliced = [Event(said, EventKind.TOKENS, text_end=answer.text_length)] if said else []
        answer.note = answer.note | later.note
        return (
            [*spliced, Event(answer.end(self.usage, at_limit=later.hit_limit), is_final=True)] if is_over else spliced
        )

    @property
    def usage(self) -> Usage:
        """Of the whole answer. The later replica counts the text so far as prompt, and its own tokens from zero."""
        before, later = self._before, self.source.answer.usage(self.source.attempt.output.tokens or 0)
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
