"""Whether an English answer ends at a sentence, item, row or line, judged without the gateway's own rules."""

import re

_FENCE = re.compile(r"^[ \t]*```.*$", re.MULTILINE)
_MARKER = re.compile(r"^\s*(?:[-*+]|\d+[.)])(?:\s+|$)")
_SENTENCE_END = re.compile(r"(?<!\bDr)(?<!\bMr)(?<!\bMrs)(?<!\b[A-Za-z])[.!?][\"'\u201d\u2019)*]*\Z")


def ends_well(text: str, written: str) -> bool:
    """`written` is all that the model wrote, which shows whether the last line is whole."""
    text = text.rstrip()
    before, _, line = text.rpartition("\n")
    previous = before.rstrip().rpartition("\n")[2]
    if len(_FENCE.findall(text)) % 2:
        return False
    if _FENCE.match(line):
        return not _FENCE.match(previous) and _is_whole_line(before.rstrip(), written)
    if line.lstrip().startswith("|"):
        is_whole = _is_whole_line(text, written) or line.count("|") == previous.count("|")
        return is_whole and "|" in previous and bool(line.strip("|-: "))
    own = _MARKER.sub("", line)
    if not own or own.startswith("#") or own.rstrip("*").endswith(":") or own.count("**") % 2 or own.count("`") % 2:
        return False
    is_sentence = bool(_SENTENCE_END.search(own)) and not written.removeprefix(text)[:1].isalnum()
    return is_sentence or _is_whole_line(text, written)


def _is_whole_line(text: str, written: str) -> bool:
    return written.startswith(text) and written[len(text) :].lstrip(" \t\r").startswith("\n")
