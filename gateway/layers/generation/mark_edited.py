"""Marks a stream whose request the gateway has changed, in the event that has its finish reason."""

from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import Event, Step


class _MarkEdited(Step):
    ignores_plain_tokens = True
    _is_marked = False

    @staticmethod
    def is_needed(attempt: GenerationAttempt) -> bool:
        return bool(attempt.output.note)

    def transform(self, events: list[Event]) -> list[Event]:
        for position, event in enumerate(events):
            if event.is_final and not self._is_marked and (raw := self.answer.with_note(event.raw)) is not None:
                events[position], self._is_marked = event._replace(raw=raw), True
        return events


mark_edited = _MarkEdited.layer
