import json

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, answers, chunk, streams

SORRY = [{"static": {"text": "Sorry."}}]


def observed(kind="openai", **stage):
    return one_stage(kind, 150, pipeline={"mode": "observe"}, **stage)


@pytest.mark.parametrize(
    ("body", "would"), [(CHAT, "partial"), (STREAM, "partial"), (CHAT | {"tools": TOOLS}, "static")]
)
async def test_nothing_is_changed_or_cut_and_the_log_says_what_would_have_been(body, would):
    plan = observed(model="other", last_call_ms=500, tokens={"ms_per_token": 10}, idle_ms=1, fallback=SORRY)
    rig = Rig(plan, Llm(length=40))
    got = await rig.call(GENERATE, body, headers={"accept-encoding": "gzip"})
    assert (got.outcome, got.words) == ("ok", 40)
    assert (rig.seen[0].body, rig.seen[0].header("accept-encoding")) == (json.dumps(body).encode(), "gzip")
    assert (rig.last_line["mode"], rig.last_line["would"], rig.last_line["tokens"]) == ("observe", would, 40)


async def test_a_stream_passes_byte_for_byte():
    parts = [b": ping\r\n\r\n", b"data: {bro", b"ken\r\n\r\n", b"data: " + json.dumps(chunk({"content": "a"})).encode()]
    got = await Rig(observed(), streams(*parts)).call(GENERATE, STREAM)
    assert (got.body, got.whole) == (b"".join(parts), True)


@pytest.mark.parametrize(
    ("handler", "stage", "status", "would"),
    [
        (answers(after=100), {}, 200, "ok"),
        (answers(after=200), {}, 200, "timeout"),
        (answers(after=200), {"optional": True}, 200, "skipped"),
        (answers(status=500), {"fallback": SORRY}, 500, "static"),
    ],
)
async def test_would_follows_the_fallback_chain(handler, stage, status, would):
    rig = Rig(observed("http", **stage), handler)
    assert ((await rig.call("/p/s/x")).status, rig.last_line["would"]) == (status, would)


async def test_a_late_first_token_would_have_fallen_back():
    rig = Rig(observed(fallback=SORRY), Llm(ttft=200, length=3))
    await rig.call(GENERATE, STREAM)
    assert (rig.last_line["would"], rig.last_line["first_token_ms"]) == ("static", 200)


async def test_with_no_time_left_the_upstream_is_still_called():
    assert (await Rig(observed("http"), answers()).call("/p/s/x", left=0)).status == 200


async def test_a_stage_needs_no_budget():
    plan = observed("http")
    del plan["pipelines"]["p"]["stages"][0]["budget_ms"]
    rig = Rig(plan, answers(after=20))
    await rig.call("/p/s/x")
    assert (rig.last_line["allowance_ms"], rig.metric("stage_duration_seconds_count")) == (150, 1)


@pytest.mark.parametrize("ending", [[], [{"error": {"message": "No."}}, "[DONE]"]])
async def test_a_stream_that_fails_is_logged_as_an_error(ending):
    rig = Rig(observed(fallback=SORRY), Llm(length=3))
    await rig.call(GENERATE, STREAM)  # which shows that this server gives finish reasons
    rig.upstream.handler = streams(chunk({"content": "a"}), *ending)
    assert (await rig.call(GENERATE, STREAM)).whole
    assert (rig.last_line["outcome"], rig.last_line["would"]) == ("error", "error")
