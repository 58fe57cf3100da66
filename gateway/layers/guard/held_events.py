"""Which of a stream's events to ask about next, and which may leave. It does no I/O."""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass

from gateway.layers.generation.events import Event
from gateway.layers.guard.passages import Addition, Passage, Passages
from gateway.protocols.generation.boundaries import sentence_ends

# Text with no sentence end is checked after so long, or at this length. Chosen: each is about a long sentence.
_LONGEST_WAIT_S, _LONGEST_PIECE = 0.5, 200
_LOOK_BACK = 32  # characters that tell a sentence's end from an abbreviation


@dataclass(slots=True)
class _Held:
    event: Event
    additions: list[Addition]
    arrived_at: float
    ends_sentence: bool = False

    @property
    def has_words(self) -> bool:
        return any(passage.text[start:end].strip() for passage, start, end in self.additions)

    @property
    def text_bytes(self) -> int:
        return len(self.event.raw) if self.additions else 0


class HeldEvents:
    """Events leave in their order, so one with no text waits for the text before it."""

    def __init__(self, passages: Passages) -> None:
        self._passages = passages
        self._asked, self._unasked = deque[_Held](), list[_Held]()
        self._unasked_length = 0
        self.size = self.text_size = 0  # in bytes: of all events, and of those with text
        self.has_asked = False  # about more than white space
        self.has_begun = False  # some have been released

    def __bool__(self) -> bool:
        return bool(self._asked or self._unasked)

    @property
    def has_text(self) -> bool:
        return bool(self._unasked) or any(each.has_words for each in self._asked)

    @property
    def due_at(self) -> float:
        """When to ask about the text, even if its sentence has not ended."""
        return self._unasked[0].arrived_at + _LONGEST_WAIT_S if self._unasked else math.inf

    def add(self, event: Event, at: float) -> None:
        held = _Held(event, self._passages.read(event.raw), at)
        (self._unasked if held.additions or self._unasked else self._asked).append(held)
        self.size, self.text_size = self.size + len(event.raw), self.text_size + held.text_bytes
        for passage, start, end in held.additions:
            self._unasked_length += end - start
            offset = max(start - _LOOK_BACK, 0)
            tail = passage.text[offset:end]
            # After a number, only the next token shows that a full stop has ended the sentence.
            last = next(sentence_ends(tail, max(start - offset - 1, 0), is_last=True), None)
            if "\n" in tail[start - offset :] or (last is not None and last + offset > start):
                held.ends_sentence = True
            elif last is not None and len(self._unasked) > 1:
                self._unasked[-2].ends_sentence = True

    def next_to_ask(self, *, is_due: bool, is_ending: bool) -> dict[Passage, int]:
        """How far to check each passage now: to the last sentence's end or, if that cannot wait, the last word's."""
        unasked = self._unasked
        count = len(unasked) if is_ending else max((n for n, e in enumerate(unasked, 1) if e.ends_sentence), default=0)
        if not count and (is_due or self._unasked_length >= _LONGEST_PIECE):
            count = max((n for n, each in enumerate(unasked) if _begins_word(each)), default=0) or len(unasked)
        while 0 < count < len(unasked) and not unasked[count].additions:
            count += 1
        asking, self._unasked = unasked[:count], unasked[count:]
        self._asked += asking
        self.has_asked = self.has_asked or any(each.has_words for each in asking)
        additions = [addition for each in asking for addition in each.additions]
        self._unasked_length -= sum(end - start for _, start, end in additions)
        return {passage: end for passage, _, end in additions}

    def take_passed(self, passed_pieces: Container[str], *, is_ending: bool) -> list[Event]:
        """Opening events and white space wait for the first word, since until then a failure can have its status."""
        count = 0
        for each in self._asked:
            if any(passage.passed(passed_pieces) < end for passage, _, end in each.additions):
                break
            count += 1
        passed = [self._asked.popleft() for _ in range(count)]
        if not (self.has_begun or any(each.has_words for each in passed) or (is_ending and not self)):
            self._asked.extendleft(reversed(passed))
            return []
        self.has_begun |= bool(passed)
        self.size -= sum(len(each.event.raw) for each in passed)
        self.text_size -= sum(each.text_bytes for each in passed)
        return [each.event for each in passed]


def _begins_word(held: _Held) -> bool:
    return any(passage.text[start].isspace() for passage, start, end in held.additions if end > start)
