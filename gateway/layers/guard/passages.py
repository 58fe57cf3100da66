"""Collects an answer's texts, and divides them into overlapping pieces that a classifier can take whole."""

import json
import re
from collections import deque
from collections.abc import Container, Iterator
from itertools import islice
from typing import NamedTuple

from gateway.core.bodies.body import parse
from gateway.protocols.framing import DONE
from gateway.protocols.generation.request import Generation
from gateway.protocols.generation.texts import Text, holds_arguments

_CONTEXT_SHARE = 3  # a third of a full piece is earlier text. Chosen: by default, about 25 words.
_LONGEST_WORD = 24  # chosen: in characters. Text with longer runs is divided anywhere.
_MAX_COMPARED = 16  # chosen: the texts in which a repeat is looked for. Any other repeat is checked again.
_SPACE, _LAST_SPACE = re.compile(r"\s"), re.compile(r"\s\S*\Z")
_JSON = re.compile(r"\s*[\[{]")
_CODE_POINTS = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')


class Passage:
    """One growing text, such as a choice's reasoning or a tool call's arguments."""

    def __init__(self, text: str = "", *, is_json: bool = False) -> None:
        self.text, self._is_json = text, is_json
        self.asked = 0  # the characters that are in some piece
        self._passed = 0
        self._unanswered: deque[tuple[int, str | None]] = deque()  # where each piece ends. A blank one needs no check.

    def next_pieces(self, end: int, max_bytes: int, *, only_full: bool = False) -> Iterator[str]:
        """The pieces up to `end`. A full one does not depend on what follows, so its verdict can be used again."""
        while self.asked < end:
            start = self._context_start(max_bytes // _CONTEXT_SHARE)
            stop = min(start + len(first_bytes(self.text[start : start + max_bytes], max_bytes)), end)
            if stop == end and only_full:
                return
            if stop < end and (space := _LAST_SPACE.search(self.text, max(stop - _LONGEST_WORD, self.asked + 1), stop)):
                stop = space.start()
            piece = None if self.text[self.asked : stop].isspace() else self._as_read(start, stop)
            self._unanswered.append((stop, piece))
            self.asked = stop
            if piece is not None:
                yield piece

    def passed(self, passed_pieces: Container[str]) -> int:
        """How many characters have passed, counted from the start."""
        while self._unanswered and ((piece := self._unanswered[0][1]) is None or piece in passed_pieces):
            self._passed = self._unanswered.popleft()[0]
        return self._passed

    def _context_start(self, size: int) -> int:
        start = self.asked - len(last_bytes(self.text[max(self.asked - size, 0) : self.asked], size))
        space = _SPACE.search(self.text, start, min(start + _LONGEST_WORD, self.asked)) if start else None
        return space.end() if space else start  # half a word may be another word

    def _as_read(self, start: int, stop: int) -> str:
        """JSON's escapes would hide words from a classifier. Where it only looks like JSON, no letter may be lost."""
        piece = self.text[start:stop]
        if _JSON.match(self.text):
            piece = (_ESCAPES if self._is_json else _CODE_POINTS).sub(lambda found: json.loads(f'"{found[0]}"'), piece)
        return piece.encode(errors="replace").decode()


class Addition(NamedTuple):
    passage: Passage
    start: int
    end: int


class Passages:
    """All the texts of one answer."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._by_field: dict[tuple[str, ...], Passage] = {}

    def __iter__(self) -> Iterator[Passage]:
        return iter(self._by_field.values())

    def read(self, raw: bytes) -> list[Addition]:
        """Takes in a whole answer or whole events, and returns what they add."""
        additions = []
        for field, value, is_delta in self._texts(raw):
            passage = self._by_field.get(field)
            known = filter(None, (passage, *islice(self, _MAX_COMPARED)))
            if not is_delta and any(value in each.text for each in known):
                continue
            if passage is None:
                is_json = holds_arguments(field) or not self._generation.is_plain_text
                passage = self._by_field[field] = Passage(is_json=is_json)
            start = len(passage.text)
            passage.text += value if is_delta else value.removeprefix(passage.text)
            additions.append(Addition(passage, start, len(passage.text)))
        return additions

    def _texts(self, raw: bytes) -> Iterator[Text]:
        generation, framing = self._generation, self._generation.framing
        if raw.lstrip().startswith(b"{") and (whole := parse(raw)) is not None:
            yield from generation.texts_in(whole)
            return
        for event in filter(bytes.strip, raw.split(framing.separator)):
            data = framing.data_of(event) or event
            if (document := parse(data)) is not None:
                yield from generation.texts_in(document)
            elif data != DONE:
                yield Text((), data.decode(errors="replace"), is_delta=True)


def first_bytes(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def last_bytes(text: str, size: int) -> str:
    return text.encode(errors="replace")[-size:].decode(errors="ignore")
