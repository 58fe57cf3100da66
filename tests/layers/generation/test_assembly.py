"""Which calls are streamed on a caller's behalf, and when what comes back is used."""

import gzip

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import (
    CHAT,
    ENDING,
    STREAM,
    TOOLS,
    USAGE,
    Llm,
    answers,
    chunk,
    completion,
    hangs,
    recording,
    streams,
    twin,
    words,
)
from tests.support.virtual_time import pause

CALM = completion("Calm sea")
PLAIN = [*words("Calm ", "sea"), *ENDING]
NOTE = {"id": "", "created": 0, "model": "", "choices": [{"index": 0, "filtered": {}}], "usage": {"prompt_tokens": 0}}


def rig_for(handler, budget_ms=600, **stage):
    return Rig(one_stage("openai", budget_ms, **stage), handler)


@pytest.mark.parametrize(
    ("extra", "stage", "is_streamed"),
    [
        ({}, {}, True),
        ({"tools": TOOLS, "tool_choice": "none"}, {}, True),
        ({"tools": TOOLS}, {}, False),
        ({"functions": TOOLS}, {}, False),
        ({"response_format": {"type": "json_object"}}, {}, False),
        ({}, {"partial": False}, False),
    ],
)
async def test_only_plain_text_that_may_be_cut_is_streamed(extra, stage, is_streamed):
    rig = rig_for(Llm(length=3), **stage)
    assert (await rig.call(GENERATE, CHAT | extra)).words == 3
    assert [seen.json.get("stream", False) for seen in rig.seen] == [is_streamed]


async def test_a_streamed_tool_call_is_never_served_to_an_unstreamed_caller():
    rig = rig_for(twin(streams(*words("<tool_call>"), *ENDING), answers(CALM)), cache={"ttl_s": 60})
    got = [await rig.call(GENERATE, body | {"tools": TOOLS}) for body in (STREAM, CHAT, STREAM)]
    assert [(each.text, each.outcome) for each in got] == [
        ("<tool_call>", "ok"),
        ("Calm sea", "ok"),
        ("<tool_call>", "cached"),
    ]


@pytest.mark.parametrize(
    "stream",
    [
        streams(*words("Calm ", "sea"), USAGE),
        streams(*words("Calm ", "sea"), chunk({}, "stop"), "[DONE]"),
        streams(*(chunk({}) | {"choices": [{"thought": each}]} for each in "ab"), *PLAIN),
        streams(b'data: {"a": 1}\ndata: {"b": 2}\n'),
        streams(gzip.compress(b"data: [DONE]\n\n"), content_encoding="gzip"),
        answers(b"Calm sea"),
    ],
    ids=["no reason", "no usage", "fragments", "no blank lines", "compressed", "other"],
)
async def test_a_stream_that_is_not_understood_is_remembered_for_its_model_and_then_tried_again(stream):
    rig = rig_for(twin(stream, answers(CALM)))
    for model, wait_s in (("m", 0), ("m", 0), ("other", 0), ("m", 31), ("m", 500), ("m", 101)):
        await pause(wait_s * 1000)
        got = await rig.call(GENERATE, CHAT | {"model": model})
        assert (got.json, got.outcome, rig.seen[-1].json) == (CALM, "ok", CHAT | {"model": model})
    assert [seen.json["model"] for seen in rig.seen if "stream" in seen.json] == ["m", "other", "m", "m"]


async def test_with_no_time_to_ask_again_a_whole_text_is_delivered_and_its_usage_marked():
    rig = rig_for(streams(*words("Calm ", "sea"), 400, chunk({}, "stop"), "[DONE]"))
    got = await rig.call(GENERATE, CHAT)
    assert (got.text, got.outcome, got.json["x_budget"], len(rig.seen)) == ("Calm sea", "ok", {"usage": "estimated"}, 1)


async def test_with_no_time_for_all_of_it_the_second_try_is_capped():
    rig = rig_for(twin(streams(*words(*"abcdefgh"), gap=40), Llm(per_token=40)))
    got = await rig.call(GENERATE, CHAT)
    assert (got.outcome, got.header("x-budget-decisions")) == ("partial", "unstream, cap")


@pytest.mark.parametrize("content_type", ["application/json", "text/plain", "application/x-ndjson", ""])
@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_stream_of_any_content_type_is_read_and_cut(body, content_type):
    rig = rig_for(streams(b"da", b'ta: {"choices": []}\n\n', *words("Calm "), then=hangs, content_type=content_type))
    got = await rig.call(GENERATE, body)
    assert (
        rig.last_line["outcome"] == "partial"
        and b"Calm " in got.body
        and got.body.startswith(b"data") == (body is STREAM)
    )


@pytest.mark.parametrize("stage", [{}, {"tokens": False}, {"partial": False}])
@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
async def test_a_caller_that_asked_for_json_gets_it_from_a_server_that_always_streams(stage, content_type):
    rig = rig_for(streams(*PLAIN, content_type=content_type), **stage)
    assert (await rig.call(GENERATE, CHAT)).text == "Calm sea"
    for rig.upstream.handler in (streams(*words("Calm"), "[DONE]"), streams(b"\x1f\x8b", content_encoding="gzip")):
        assert (await rig.call(GENERATE, CHAT)).json["error"]["code"] == "upstream_invalid"


async def test_a_compressed_stream_is_not_capped_since_it_could_not_be_marked():
    rig = rig_for(streams(b"\x1f\x8b", content_encoding="gzip"), tokens={"ms_per_token": 10})
    assert [(await rig.call(GENERATE, STREAM)).body for _ in range(2)] == [b"\x1f\x8b"] * 2
    assert ["max_tokens" in seen.json for seen in rig.seen] == [True, False, False]


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_side_notes_blanks_do_not_reach_a_cuts_ending(body):
    got = await rig_for(streams(NOTE, *words("Calm "), NOTE, then=hangs)).call(GENERATE, body)
    ending = got.json if body is CHAT else got.events[-2]
    assert (ending["id"], ending["created"], ending["model"], got.finishes) == ("c1", 1, "m", ["length"])


def message_events(start, block, *deltas):
    yield {"type": "message_start", "message": {"id": "a", "content": start, "usage": {"input_tokens": 1}}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": block}}
    yield from ({"type": "content_block_delta", "index": 0, "delta": {"text": each}} for each in deltas)


ITEM = {"id": "i", "type": "message", "role": "assistant", "content": []}
CALM_PART = {"type": "output_text", "text": "Calm "}
SEA = {"type": "response.output_text.delta", "item_id": "i", "delta": "sea"}


@pytest.mark.parametrize(
    ("route", "events"),
    [
        ("messages", message_events([], "Calm ", "sea")),
        ("messages", message_events([{"type": "text", "text": "Calm "}], "", "sea")),
        ("responses", [{"type": "response.output_item.added", "item": ITEM | {"content": [CALM_PART]}}, SEA]),
        ("responses", [{"type": "response.content_part.added", "item_id": "i", "part": CALM_PART}, SEA]),
        ("responses", [{"type": "response.output_text.done", "item_id": "i", "text": "Calm sea"}]),
        ("responses", [SEA | {"delta": "Calm "}, SEA, {"type": "response.output_item.done", "item": ITEM}]),
        ("chat/completions", [completion("Calm ", None), *words("sea")]),
        ("chat/completions", [*words("Calm "), completion("Calm sea", None)]),
    ],
)
async def test_no_text_is_dropped_wherever_it_first_appears(route, events):
    got = await rig_for(streams(*events, then=hangs)).call(f"/p/s/v1/{route}", CHAT)
    assert got.outcome == "partial" and got.body.count(b'"Calm sea"') == 1


@pytest.mark.parametrize("lost", ["output", "usage", "id", "status"])
async def test_a_last_event_that_lacks_something_is_not_used(lost):
    path, body, whole, events = recording("vllm", "responses")
    last = {"type": "response.completed", "response": whole | {lost: [] if lost == "output" else None}}
    rig = rig_for(twin(streams(*events[:-1], last), answers(whole)))
    assert (await rig.call("/p/s" + path, body)).json == whole and len(rig.seen) == 2


@pytest.mark.parametrize("before", [[], [chunk({}, "stop")]])
async def test_after_a_filters_objection_the_server_says_what_to_show_and_the_next_call_is_still_streamed(before):
    withheld = completion("", "content_filter")
    rig = rig_for(
        twin(streams(*words("Rude"), *before, chunk({}, "content_filter"), USAGE, "[DONE]"), answers(withheld))
    )
    assert [(await rig.call(GENERATE, CHAT)).json for _ in range(2)] == [withheld] * 2 and len(rig.seen) == 4


async def test_a_whole_text_is_not_lost_if_asking_again_for_its_usage_fails():
    rig = rig_for(twin(streams(*words("Calm ", "sea"), chunk({}, "stop"), "[DONE]"), hangs))
    got = await rig.call(GENERATE, CHAT)
    assert (got.text, got.outcome, got.header("x-budget-decisions")) == ("Calm sea", "ok", "unstream, restore")
    assert got.json["x_budget"] == {"usage": "estimated"} and rig.in_flight == 0


async def test_text_that_comes_both_ways_counts_once_and_an_early_usage_is_not_the_last():
    both = [chunk({}) | {"choices": [{"text": each, "delta": {"content": each}}]} for each in ("Calm ", "sea")]
    early, last = (
        USAGE | {"usage": {"prompt_tokens": 1, "completion_tokens": 0}},
        chunk({}, "stop") | {"usage": USAGE["usage"]},
    )
    got = await rig_for(streams(early, *both, last, "[DONE]")).call(GENERATE, CHAT)
    assert (got.text, got.json["usage"]) == ("Calm sea", USAGE["usage"])


async def test_a_whole_answer_that_is_labelled_as_events_passes():
    async def handler(seen):
        seen.send(CALM, content_type="text/event-stream")

    assert (await rig_for(handler).call(GENERATE, CHAT)).json == CALM
