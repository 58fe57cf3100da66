"""Asks for the rest of an answer and joins it to the text so far. A server may begin a new answer instead."""

from gateway.core.bodies.body import Document
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.edits import TEMPLATE_WITHOUT_THINKING, merged
from gateway.protocols.generation.endings import is_in_code
from gateway.protocols.generation.request import Generation

_SAME_START = 24  # chosen: characters. A continuation hardly repeats so much of its answer's opening by chance.
_BEFORE_A_CAPITAL = "([{<\"'“‘„«*_-–—/@#"  # noqa: RUF001


def request_for_rest(generation: Generation, begun: Answer) -> Document | None:
    """Return the request for the rest of an answer, or None unless that is plain text and can be asked for."""
    if begun.has_tool_call or begun.garbled or begun.finished or begun.text_length != len(begun.text):
        return None
    # Templates trim white space at the end of a message, and tokenisers join it to the next word.
    prefix = begun.text.rstrip()
    if (document := generation.continued(prefix) if prefix else generation.document) is None:
        return None
    has_thought = begun.has_text and begun.pieces > begun.text_pieces
    return generation.streaming(merged(document, TEMPLATE_WITHOUT_THINKING) if has_thought else document)


def new_text(shown: str, written: str, *, is_over: bool) -> str | None:
    """Return what `written` adds to `shown`: nothing while it is too soon to say, and None if they cannot be joined."""
    begun, start = shown.strip(), written.lstrip()
    if not (begun and start):
        return start if shown else written
    if start.startswith(begun):  # it has started again, in the same words
        written = start[len(begun) :]
    elif begun.startswith(start) and (not is_over or len(start) >= _SAME_START):
        return None if is_over else ""
    elif start.startswith(begun[:_SAME_START]) or _opens_an_answer(begun, written):
        return None
    for character in shown[len(shown.rstrip()) :]:  # the white space that it writes again
        written = written.removeprefix(character)
    return written


def _opens_an_answer(begun: str, written: str) -> bool:
    """Whether it starts with a capital or a heading, where text that went on would have put a space first."""
    first, last = written[0], begun[-1]
    is_in_a_word = last.isupper() or last in _BEFORE_A_CAPITAL or (not last.isascii() and last.lower() == last.upper())
    return (first.isupper() or first == "#") and not is_in_a_word and not is_in_code(begun)
