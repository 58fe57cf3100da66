"""Marks an answer that the cap ended, so that it is not taken for one that reached the caller's own limit."""

from gateway.core import Outcome
from gateway.core.failures import TimedOut
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import Event, EventKind, Step


def no_text_within_cap(attempt: GenerationAttempt) -> TimedOut:
    return TimedOut("no_answer_text", f"The {attempt.cap} tokens that had time held no answer text, only reasoning.")


class _MarkCapped(Step):
    """Says in its last events that the cap ended an answer. Those that seem to be the last wait until that is sure."""

    ignores_plain_tokens = True
    _held: tuple[Event, ...] = ()

    @staticmethod
    def is_needed(attempt: GenerationAttempt) -> bool:
        return attempt.cap is not None

    def transform(self, events: list[Event]) -> list[Event]:
        answer, passed = self.answer, list[Event]()
        if not (answer.finished or self._held or self.is_over):
            return events
        is_at_cap = answer.error is None and self.attempt.stopped_at_cap(answer)
        for event in events:
            is_last = is_at_cap and event.is_final
            if event.kind is EventKind.TOKENS or not is_last:
                passed += self._release()
            if not is_last:
                passed.append(event)
            elif event.kind is not EventKind.PING:
                self._held += (event,)
        if not (self.is_over and is_at_cap):
            return passed + self._release() if self.is_over else passed
        last_events = [event.raw for event in self._release()]
        if not answer.has_text:
            self.ready += passed
            self.attempt.log_as_unused(Outcome.TIMEOUT)
            raise no_text_within_cap(self.attempt)
        self.reply.outcome = Outcome.PARTIAL
        return [*passed, Event(answer.mark_capped(last_events, self.attempt.output.tokens or 0), is_final=True)]

    def _release(self) -> list[Event]:
        held, self._held = self._held, ()
        return list(held)

    def stop(self, outcome: Outcome) -> None:
        self.ready += self._release()
        super().stop(outcome)

    @property
    def has_said_all(self) -> bool:
        return not self._held and super().has_said_all


mark_capped = _MarkCapped.layer
