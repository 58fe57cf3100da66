import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.bodies import json_members
from gateway.core.bodies.body import Unparsed, dump_request
from gateway.core.bodies.chunks import Chunks

TEXTS = st.text(st.sampled_from('a"\\é\n,:[]{}'), max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def read(raw, size=1 << 16):
    return asyncio.run(json_members.read_members(Chunks(raw[at : at + size] for at in range(0, len(raw), size))))


@given(st.dictionaries(TEXTS, VALUES, min_size=1), st.integers(1, 40), st.integers(0, 60), st.sampled_from([None, 1]))
def test_every_value_is_kept_however_the_body_is_split_and_whichever_are_parsed(document, size, room, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_members, "_MAX_PARSED_BYTES", room)
        found = read(json.dumps(document, ensure_ascii=False, indent=indent).encode(), size)
    assert list(found) == list(document) and json.loads(bytes(dump_request(found))) == document
    for key, value in found.items():
        if isinstance(value, Unparsed):
            assert value.items == (len(document[key]) if isinstance(document[key], list) else 0)


def test_the_last_of_two_equal_keys_wins_as_it_does_on_the_server():
    assert read(b'{"a": "%b", "a": 1}' % (b"x" * 300_000)) == {"a": 1}


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"[1]",
        b'{"a": "',
        b'{"a": 1',
        b'{"a": 1} x',
        b'{"a": 1}{}',
        b'{"a"}',
        b'{"a": 1,}',
        b"{a:1}",
    ],
)
def test_what_is_not_one_object_is_not_read(raw):
    assert read(raw) is None


def test_endless_members_are_given_up_on():
    assert read(json.dumps(dict.fromkeys(map(str, range(2000)))).encode()) is None


@given(st.lists(st.binary(max_size=5)), st.slices(30))
def test_chunks_are_sliced_like_bytes(parts, span):
    span = slice(span.start, span.stop)
    assert bytes(Chunks(parts)[span]) == b"".join(parts)[span]


@pytest.mark.parametrize("odd", [b"NaN", b"1e999", b'"\\ud83c"', b'"caf\xe9"', b"[" * 2000 + b"]" * 2000])
def test_a_value_that_the_fast_parser_refuses_stays_exactly_as_it_was(odd):
    found = read(b'{"model":"a","odd":%b}\0' % odd)
    assert bytes(dump_request(found | {"model": "b"})) == b'{"model":"b","odd":%b}' % odd


def test_rows_deep_inside_a_member_are_passed_over_and_its_items_still_counted():
    document = {"inputs": [{"data": [[[0.5, 1]] * 300] * 100}] * 3, "id": "a"}
    found = read(json.dumps(document).encode())
    assert (found["inputs"].items, found["id"], json.loads(bytes(dump_request(found)))) == (3, "a", document)
