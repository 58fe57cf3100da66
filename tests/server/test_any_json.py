"""No shape of request, and no shape of event, may crash a call."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzz import with_value
from tests.support.rig import Got, Rig, one_stage
from tests.support.upstreams import answers, hangs, recording, streams
from tests.support.virtual_time import VirtualLoop

REQUEST_KEYS = [
    *("stream", "stream_options", "max_tokens", "max_output_tokens", "n_predict", "min_tokens", "n", "prompt", "model"),
    *("tools", "tool_choice", "response_format", "text", "thinking", "output_config", "parameters", "documents"),
    *("sampling_parameters", "text_input", "type", "format", "budget_tokens", "searches", "top_n", "sequence_id"),
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["", "a", "{}"])
ROUTES = [
    *(("openai", f"/v1/{route}") for route in ("chat/completions", "completions", "responses", "messages", "rerank")),
    *(("triton", f"/v2/models/m/{verb}") for verb in ("generate", "generate_stream", "infer")),
    ("qdrant", "/collections/c/points/query/batch"),
]
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(REQUEST_KEYS), inner),
    max_leaves=5,
)


def call(kind, route, body, handler):
    async def once():
        generation = {} if kind == "qdrant" else {"tokens": {"ms_per_token": 10}, "model": "x", "last_call_ms": 900}
        rig = Rig(one_stage(kind, 500, fallback=["skip"], **generation), handler)
        got = await rig.call("/p/s" + route, body)
        assert rig.last_line.get("error") != "internal_error" and got.whole and rig.in_flight == 0
        return got

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(once())


@given(st.sampled_from(ROUTES), st.dictionaries(st.sampled_from(REQUEST_KEYS), VALUES, max_size=8))
def test_any_request_gets_the_upstreams_answer_or_a_fallback(route, body):
    assert call(*route, body, answers()).json == {"ok": True}
    assert call(*route, body, hangs).outcome in ("skipped", "timeout")


@given(st.sampled_from(["chat", "chat-tool", "completions", "responses", "messages"]), st.booleans(), st.data())
def test_any_value_anywhere_in_a_real_stream_is_survived(name, streamed, data):
    path, body, whole, raw_events = recording("vllm", name)
    events = Got(body=b"".join(raw_events)).events
    events = data.draw(with_value(events[: data.draw(st.integers(1, len(events)))], VALUES))

    def handler(seen):
        return (streams(*events, then=hangs) if seen.json.get("stream") else answers(whole))(seen)

    assert call("openai", path, body | {"stream": streamed}, handler).status in (200, 502, 504)
