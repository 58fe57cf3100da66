"""One base64 photo makes a request too large to parse. It is never edited, but its answer is still looked after."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.outline import outline
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm, chunk, hangs, streams

PHOTO = {"image": "x" * (1 << 20)}
PLAN = one_stage("openai", 600, tokens={"ms_per_token": 10}, fallback=[{"static": {"text": "Sorry."}}])


async def test_its_stream_is_cut_but_its_body_is_untouched():
    rig = Rig(PLAN, Llm())
    got = await rig.call(GENERATE, PHOTO | STREAM)
    assert (got.words, got.finishes, got.header("x-budget-decisions")) == (57, ["length"], "unread")
    assert rig.seen[0].body == json.dumps(PHOTO | STREAM).encode()
    as_json = await rig.call(GENERATE, PHOTO | STREAM | {"response_format": {"type": "json_object"}})
    assert as_json.events[-1]["error"]["code"] == "deadline_exceeded"


@pytest.mark.parametrize(("body", "shape"), [(CHAT, "application/json"), (STREAM, "text/event-stream")])
async def test_its_fallback_has_the_shape_that_was_asked_for(body, shape):
    rig = Rig(PLAN, lambda seen: (streams(b": ping\n\n", then=hangs) if "stream" in seen.json else hangs)(seen))
    got = await rig.call(GENERATE, PHOTO | body)
    assert got.text == "Sorry." and got.header("content-type").startswith(shape) and rig.seen[0].json == PHOTO | body


async def test_a_request_that_cannot_be_read_at_all_gets_errors_and_never_a_wrong_shape():
    rig, zipped = Rig(PLAN, hangs), gzip.compress(json.dumps(STREAM).encode())
    assert (await rig.call(GENERATE, zipped, headers={"content-encoding": "gzip"})).status == 504
    rig.upstream.handler = streams(chunk({"content": "Hi"}))
    got = await rig.call(GENERATE, zipped, headers={"content-encoding": "gzip"})
    assert got.events[-1]["error"]["code"] == "upstream_broke_off"


TEXTS = st.text(st.sampled_from('a"\\é\n'), max_size=8)


@given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), max_size=5), st.integers(1, 9000))
def test_an_outline_keeps_all_but_long_strings_however_the_body_is_split(entries, size):
    document = {key: [text + "x" * 5000 * is_long + text, 1] for key, text, is_long in entries}
    raw = json.dumps(document, ensure_ascii=False).encode()
    expected = {key: ["" if len(text) >= 5000 else text, 1] for key, (text, _) in document.items()}
    assert outline(raw[start : start + size] for start in range(0, len(raw), size)) == expected


@pytest.mark.parametrize(
    "raw", [b'{"a": [' + b"1," * (1 << 20) + b"1]}", b'{"a": [' + b'"",' * 9000 + b"1]}", b'{"a": "'], ids=len
)
def test_an_outline_gives_up_on_what_would_take_long_or_is_not_json(raw):
    assert outline([raw]) is None
