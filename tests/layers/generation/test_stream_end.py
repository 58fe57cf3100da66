"""A stream is over when the server says so or closes, not at a finish reason."""

import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, ENDING, STREAM, TOOLS, USAGE, breaks, chunk, hangs, streams, words

STOP = chunk({}, "stop")
both_ways = pytest.mark.parametrize("body", [CHAT, STREAM], ids=["unstreamed", "streamed"])


def rig_for(handler, budget_ms=10_000, **stage):
    return Rig(one_stage("openai", budget_ms, **stage), handler)


@both_ways
async def test_text_after_a_finish_reason_is_waited_for(body):
    rig = rig_for(streams(*words("a", "b", "c", finish="stop"), USAGE, "[DONE]", gap=1900))
    got = await rig.call(GENERATE, body)
    assert (got.text, rig.last_line["outcome"], len(rig.seen)) == ("abc", "ok", 1)


async def test_a_second_tool_call_and_an_objection_reach_a_caller_that_streams():
    calls = [chunk({"tool_calls": [{"index": n, "function": {"name": "f"}}]}, "tool_calls") for n in range(2)]
    events = [*calls, chunk({}, "content_filter"), "[DONE]"]
    assert (await rig_for(streams(*events, gap=900)).call(GENERATE, STREAM | {"tools": TOOLS})).events == events


@both_ways
async def test_where_every_chunk_has_a_finish_reason_the_deadline_still_makes_a_cut(body):
    rig = rig_for(None, 350)
    endless, stalls = (
        streams(*words(*"abcdef", finish="stop"), gap=100),
        streams(*words("a", finish="stop"), then=hangs),
    )
    for rig.upstream.handler, text in ((endless, "abc"), (stalls, "a")):
        got = await rig.call(GENERATE, body)
        assert (got.text, got.finishes[-1], rig.last_line["outcome"]) == (text, "length", "partial")
    rig.upstream.handler = streams(*words("a", finish="stop"), then=breaks)
    await rig.call(GENERATE, body)
    assert rig.last_line["error"] == "upstream_broke_off"


async def test_a_length_on_every_chunk_is_not_taken_for_the_cap():
    events = [*words("a", "b", finish="length"), *ENDING]
    rig = rig_for(streams(*events), tokens={"ms_per_token": 10})
    assert (await rig.call(GENERATE, STREAM)).events == events and rig.last_line["outcome"] == "ok"


@both_ways
@pytest.mark.parametrize("pings", [0, 900])
async def test_a_server_that_never_closes_is_waited_for_only_once(body, pings):
    rig = rig_for(streams(*words("a"), STOP, USAGE, *[b": ping\n\n"] * pings, then=hangs))
    got = [await rig.call(GENERATE, body) for _ in range(2)]
    assert [(each.text, each.finishes, each.took) for each in got] == [
        ("a", ["stop"], approx(ms)) for ms in (2030, 280)
    ]
    assert (body is CHAT or got[0].events[-1] == "[DONE]") and rig.last_line["outcome"] == "ok"
    assert rig.seen[0].aborted_at is not None


async def test_that_is_also_learned_within_allowances_shorter_than_the_wait():
    rig = rig_for(streams(*words("a"), STOP, USAGE, then=hangs), 600)
    got = [await rig.call(GENERATE, CHAT) for _ in range(5)]
    assert [(each.outcome, round(each.took)) for each in got] == [("ok", 596)] * 4 + [("ok", 280)]


async def test_one_stream_left_open_does_not_shorten_the_wait_for_a_server_that_closes():
    closes, stays_open = streams(*words("a"), STOP, 1500, *words("b"), *ENDING), streams(*words("a"), STOP, then=hangs)
    rig = rig_for(None)
    for rig.upstream.handler in (streams(*words("a"), *ENDING), stays_open, closes):
        got = await rig.call(GENERATE, STREAM)
    assert got.text == "ab"


@pytest.mark.parametrize("tail", [[STOP], [USAGE], ["[DONE]"]])
async def test_a_stream_that_shows_in_any_way_that_it_is_over_passes_as_it_is(tail):
    rig = rig_for(streams(*words("a"), *tail))
    assert (await rig.call(GENERATE, STREAM)).events == [*words("a"), *tail] and rig.last_line["outcome"] == "ok"


@pytest.mark.parametrize(("earlier", "outcome"), [([], "ok"), (ENDING, "error")])
async def test_a_bare_end_is_a_break_unless_the_server_always_ends_so(earlier, outcome):
    rig = rig_for(streams(*words("a"), *earlier))
    await rig.call(GENERATE, STREAM)
    assert rig.last_line["outcome"] == ("ok" if earlier else "error")
    rig.upstream.handler = streams(*words("a"))
    await rig.call(GENERATE, STREAM)
    assert rig.last_line["outcome"] == outcome


async def test_hurried_calls_do_not_shorten_the_wait_of_one_that_has_time_to_see_the_close():
    rig = rig_for(streams(*words("a"), STOP, 700, chunk({}, "content_filter"), "[DONE]"))
    for _ in range(6):
        await rig.call(GENERATE, STREAM, left=500)
    assert (await rig.call(GENERATE, STREAM)).finishes == ["stop", "content_filter"]


@pytest.mark.parametrize(
    ("events", "budget_ms", "outcome"),
    [
        ([event for word in words(*"abcdef", finish="stop") for event in (word, USAGE, 100)], 350, "partial"),
        ([*words("a", "b", finish="stop"), 5000], 10_000, "ok"),
        ([*words("a"), STOP, chunk({}, "content_filter"), "[DONE]"], 10_000, "ok"),
    ],
    ids=["usage with each", "stalled", "filtered"],
)
async def test_an_answer_that_may_not_be_the_servers_last_word_is_not_stored(events, budget_ms, outcome):
    rig = rig_for(streams(*events), budget_ms, cache={"ttl_s": 60})
    for _ in range(2):
        await rig.call(GENERATE, STREAM)
        assert rig.last_line["outcome"] == outcome


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(
    ("kind", "ending", "outcome"),
    [("openai", ENDING, "ok"), ("openai", ENDING[:1], "ok"), ("http", ENDING, "ok"), ("openai", [], "cancelled")],
)
async def test_a_caller_that_hangs_up_after_the_last_event_was_answered(kind, ending, outcome, mode):
    rig = Rig(one_stage(kind, 5000, mode=mode), streams(*words("Hi"), *ending, 1000))
    await rig.call(GENERATE, STREAM, leave_after=200)
    assert (rig.last_line["outcome"], rig.in_flight) == (outcome, 0)
