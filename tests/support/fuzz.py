"""Strategies that spoil a valid input a little, since wholly random ones rarely get past a parser's first check."""

import copy

from hypothesis import strategies as st

WORDS = st.sampled_from(
    [
        *(b"0", b"-1", b"250", b"1e999", b"1e308", b"1e-320", b"nan", b"9" * 30, b".", b"low", b"null", b"true"),
        *(b",", b";", b"=", b": ", b"%", b"%0a", b"%ff", b" ", b"\t", b"\n", b"\r", b"\n\n", b"\0", b"\xff"),
        *(b"[", b"]", b"{", b"}", b'"', b"\\", b"\\ud800", b"&a ", b"*a", b"!!", b"<<", b"${", b"- ", b"data:"),
        *(text.encode() for text in ("²", "٣", "\u2028", "\ufeff")),
    ]
)
SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 0.5, 1e-300, 1e300, 2**63, 10**400, "", "a", "1", "{}", "\0"])
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "name"]), inner),
    max_leaves=3,
)


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [*([path] if path else []), *(place for key, child in children for place in places(child, (*path, key)))]


@st.composite
def with_value(draw, document, values=SCALARS | JSON):
    """The document, with any one of its values replaced."""
    target = document = copy.deepcopy(document)
    *parents, key = draw(st.sampled_from(places(document)))
    for step in parents:
        target = target[step]
    target[key] = draw(values)
    return document


@st.composite
def damaged(draw, raw):
    """The bytes, with a few stretches replaced."""
    rng = draw(st.randoms(use_true_random=False))
    for _ in range(draw(st.integers(1, 3))):
        start = rng.randrange(len(raw) + 1)
        raw = raw[:start] + draw(WORDS) + raw[start + rng.choice([0, 0, 1, 3, 30, len(raw)]) :]
    return raw
