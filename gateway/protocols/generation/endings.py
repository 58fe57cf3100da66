"""Where an answer that was broken off should end, so that what is kept reads as whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gateway.protocols.generation import boundaries, markdown
from gateway.protocols.generation.boundaries import before_open_number
from gateway.protocols.generation.markdown import Fence, Span

__all__ = ["Ending", "Place", "before_open_number", "ending", "releasable"]

Place = Literal["sentence", "item", "row", "line", "word"]

# Chosen: about 60 tokens, or two long sentences. In UTF-8 a token is three or four bytes in most scripts.
NEAR_BYTES = 240
# Chosen: fewer words than this, short of a sentence, tell a reader nothing.
FEWEST_WORDS = 6

_LEADS_ON = tuple(":,\uff1a\uff0c、،")


class Ending(NamedTuple):
    length: int  # characters of the text that are kept
    closing: str  # what closes an open code fence (with its newline), else ""
    place: Place


def ending(text: str, sent: int = 0) -> Ending | None:
    """The last place to end at, given that `sent` characters have reached the user. None if it is no answer."""
    earliest, fences = len(text[:sent].rstrip()), markdown.fences(text)
    near = max(_near(text), earliest)
    length, place = next(_places(text, fences, near), None) or (_last_word(text, fences, near, earliest), "word")
    if place == "word":
        if not sent and not boundaries.has_words(text[:length], FEWEST_WORDS):
            return None
        if not length:  # part of a word has been sent, so the more of it the better
            length = len(text[: before_open_number(text)].rstrip())
    length = max(length, sent)
    return Ending(length, markdown.closing(text[:length]) if fences else "", place)


def releasable(text: str) -> int:
    """How many characters may be sent now, so that the answer can still end at a place however it goes on."""
    fences, near = markdown.fences(text), _near(text)
    for length, place in _places(text, fences, near):
        # Only what follows shows that "example." is not "example.com", or that no quote is still to be closed.
        following = text[length:]
        if "\n" in following or (place == "sentence" and following.strip()):
            return length
    length = _last_word(text, fences, near, 0)
    return length if boundaries.has_words(text[:length], FEWEST_WORDS) else 0


def _near(text: str) -> int:
    """The first position that is near the end."""
    text = text.rstrip()
    tail = text[-NEAR_BYTES:].encode(errors="replace")[-NEAR_BYTES:]
    return len(text) - len(tail.decode(errors="ignore"))


def _places(text: str, fences: list[Fence], near: int) -> Iterator[tuple[int, Place]]:
    """The places from `near` on, the last first."""
    end = markdown.line_end(text, len(text.rstrip()))
    while end >= near:
        start = markdown.line_start(text, end)
        line, is_last = text[start:end].rstrip(), end == len(text)
        if line and start + len(line) >= near:
            if fence := markdown.fence_at(fences, start):
                # A closing line is whole without its newline, and counts if there is code above it.
                is_whole = text[fence.code : start].strip() if end == fence.end else not is_last
                if is_whole and start > fence.start:
                    yield start + len(line), "line"
            else:
                previous = text[markdown.line_start(text, start - 1) : start] if start else ""
                for length, place in _places_in_line(text[start:end], previous, max(near - start, 0), is_last):
                    yield start + length, place
        end = start - 1


def _places_in_line(line: str, previous: str, near: int, is_last: bool) -> Iterator[tuple[int, Place]]:
    whole = len(line.rstrip())
    start, is_item = markdown.after_markers(line)
    if start >= whole or markdown.is_rule(line):
        return
    if markdown.is_row(line, previous):
        has_every_cell = line[whole - 1] == "|" and line.count("|") == previous.count("|")
        if "|" in previous and (has_every_cell or not is_last):  # the first row is the header
            yield whole, "row"
        return
    spans = markdown.spans(line)

    def can_end(length: int) -> bool:
        return not _is_within(spans, length) and not markdown.is_heading(line[start:length])

    is_whole = not is_last and can_end(whole) and not line[:whole].rstrip("*_").endswith(_LEADS_ON)
    if is_whole and is_item:
        yield whole, "item"
    # A plain line with no full stop is a title, unless it follows another, as in verse.
    is_verse = is_whole and not is_item and bool(previous.strip())
    # A stop may start a little before `near` and end after it.
    for length in boundaries.sentence_ends(line, max(start, near - 8), is_last):
        if is_verse and length < whole:
            break
        if length >= near and can_end(length):
            yield length, "sentence"
    if is_verse:
        yield whole, "line"


def _is_within(spans: list[Span], position: int) -> bool:
    return any(span.start < position < span.end for span in spans)


def _last_word(text: str, fences: list[Fence], near: int, earliest: int) -> int:
    """The end of the last whole word from `earliest` on, or 0. One that is near and leaves no markup open is best."""
    start, own_text, spans = len(text) + 1, 0, list[Span]()
    for length in boundaries.word_ends(text, near):
        fence = markdown.fence_at(fences, length)
        if length < start:
            start = markdown.line_start(text, length)
            line = text[start : markdown.line_end(text, length)]
            own_text, spans = start + markdown.after_markers(line)[0], [] if fence else markdown.spans(line)
        is_markup = length <= own_text or text[length - 1] in "|#" or (fence and length <= fence.code)
        if not (is_markup or _is_within(spans, length - start) or boundaries.splits_digit_groups(text, length)):
            return length
    return next(boundaries.word_ends(text, earliest), 0)
