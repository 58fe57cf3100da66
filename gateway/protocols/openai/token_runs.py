"""Finds the texts in a run of chat chunks that are alike in all else, without parsing each."""

import re

import orjson

# A delta with a text and nothing else that adds to an answer.
_TEXT = re.compile(
    rb'"delta": ?\{(?:"\w+": ?(?:null|"assistant"), ?)*"content": ?"((?:[^"\\]|\\.)+)"(?:, ?"\w+": ?null)*\}'
)


def texts_of(chunks: list[bytes]) -> list[str] | None:
    """None unless the chunks differ only in their text, and no text could close a marker of reasoning."""
    if (found := _TEXT.search(first := chunks[0])) is None:
        return None
    before, after = first[: found.start(1)], first[found.end(1) :]
    quoted = [each[len(before) : -len(after)] for each in chunks if each.startswith(before) and each.endswith(after)]
    try:
        texts: list[str] = orjson.loads(b'["%b"]' % b'","'.join(quoted))
        text = "".join(texts)
    except (ValueError, TypeError):
        return None
    is_one_each = len(texts) == len(quoted) == len(chunks) and all(texts)
    return texts if is_one_each and ">" not in text and "]" not in text else None
