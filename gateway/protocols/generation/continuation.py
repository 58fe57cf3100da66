"""Asks for the rest of an answer and joins it to the text so far. A server may begin a new answer instead."""

from gateway.core.bodies.body import Document
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.edits import TEMPLATE_WITHOUT_THINKING, merged
from gateway.protocols.generation.prose import is_prose
from gateway.protocols.generation.request import Generation

PROBE = "The quick brown fox jumps over the"  # any model goes on from this in lower case, whatever it was asked
_SAME_START = 24  # chosen: characters. A continuation hardly repeats so much of its answer's opening by chance.
_CLOSING_MARKS = tuple(".,;:!?)]}\uff0c\u3002")


def request_for_rest(generation: Generation, begun: Answer, text: str | None = None) -> Document | None:
    """Return the request that goes on from `begun`, or from `text` in its place. None if that cannot be asked for."""
    if begun.finished or not is_prose(begun):
        return None
    # Templates trim white space at the end of a message, and tokenisers join it to the next word.
    prefix = text or begun.text.rstrip()
    if (document := generation.continued(prefix) if prefix else generation.document) is None:
        return None
    has_thought = begun.has_text and begun.pieces > begun.text_pieces
    return generation.streaming(merged(document, TEMPLATE_WITHOUT_THINKING) if has_thought else document)


def surely_goes_on(later: Answer) -> bool:
    """Whether it opens as no new answer would: in lower case, or with a mark that closes something."""
    start = later.text.lstrip()
    return start[:1].islower() or start.startswith(_CLOSING_MARKS)


def new_text(shown: str, written: str, *, goes_on: bool, is_over: bool) -> str | None:
    """Return what `written` adds to `shown`: nothing while it is too soon to say, and None if they cannot be joined.

    Unless the server `goes_on`, it has begun a new answer, which is of use only if it has the same words.
    """
    begun, start = shown.strip(), written.lstrip()
    if not begun:
        return start if shown else written
    opening = begun[:_SAME_START]
    if goes_on and len(opening) == _SAME_START and opening.startswith(start[:_SAME_START]):
        if len(start) < _SAME_START and not is_over:
            return ""
        goes_on = len(start) < _SAME_START
    if not goes_on:
        if not start.startswith(begun):
            return "" if begun.startswith(start) and not is_over else None
        written = start[len(begun) :]
    for character in shown[len(shown.rstrip()) :]:  # the white space that it writes again
        written = written.removeprefix(character)
    return written
