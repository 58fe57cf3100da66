"""The answer as far as a step has passed it on, from which the gateway can write the rest itself."""

from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import Event
from gateway.protocols.generation.answer import Answer

_MAX_UNREAD = 256  # memory bound. A shorter answer that needs no help is never read a second time.
_RUN = 32  # chosen: tokens that are alike are read as one, and an odd event spoils that for only so many


class Transcript:
    def __init__(self, attempt: GenerationAttempt) -> None:
        self._answer, self._unread = attempt.new_answer(), list[bytes]()

    def add(self, events: list[Event]) -> list[Event]:
        for event in events:
            self.add_token(event.raw)
        return events

    def add_token(self, raw: bytes) -> None:
        self._unread.append(raw)
        if len(self._unread) > _MAX_UNREAD:
            self.read()

    def read(self) -> Answer:
        answer, unread, self._unread = self._answer, self._unread, []
        for start in range(0, len(unread), _RUN):
            answer.read_all(unread[start : start + _RUN])
        return answer
