"""Joins a continuation to the text so far. A server may have ignored the request to go on, and begun a new answer."""

from gateway.protocols.generation.endings import is_in_code

_SAME_START = 24  # chosen: characters. A continuation hardly repeats so much of its answer's opening by chance.
_BEFORE_A_CAPITAL = "([{<\"'“‘„«*_-–—/@#"  # noqa: RUF001


def prefix_of(shown: str) -> str:
    """The text to go on from. Templates trim white space at its end, and tokenisers join it to the next word."""
    return shown.rstrip()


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
    for character in shown[len(prefix_of(shown)) :]:  # the white space that it writes again
        written = written.removeprefix(character)
    return written


def _opens_an_answer(begun: str, written: str) -> bool:
    """Whether it starts with a capital or a heading, where text that went on would have put a space first."""
    first, last = written[0], begun[-1]
    is_in_a_word = last.isupper() or last in _BEFORE_A_CAPITAL or (not last.isascii() and last.lower() == last.upper())
    return (first.isupper() or first == "#") and not is_in_a_word and not is_in_code(begun)
