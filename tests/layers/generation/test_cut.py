import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, breaks, chunk, hangs, streams

HELLO = chunk({"role": "assistant", "content": "Hello"})
CALLING = chunk({"tool_calls": [{"index": 0, "id": "t", "function": {"name": "look_up", "arguments": '{"a'}}]})
USAGE = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
SORRY = [{"static": {"text": "Sorry."}}]


def rig_for(handler, **stage):
    return Rig(one_stage("openai", 600, **stage), handler)


async def test_a_stream_flows_and_ends_validly_at_the_deadline():
    rig = rig_for(Llm(per_token=40))
    got = await rig.call(GENERATE, STREAM)
    assert (got.words, got.finishes, got.events[-1], got.whole) == (15, ["length"], "[DONE]", True)
    assert got.arrivals[:3] == approx([30, 70, 110]) and 595 <= got.took <= 600
    assert got.events[-2]["id"] == "c1" and got.events[-2]["x_budget"] == {"cut": "deadline_exceeded"}
    assert rig.seen[0].aborted_at is not None and rig.in_flight == 0
    assert (got.outcome, rig.last_line["outcome"], rig.last_line["ms_per_token"]) == ("ok", "partial", 40)


async def test_an_unstreamed_call_gets_the_text_so_far():
    got = await rig_for(Llm(per_token=40)).call(GENERATE, CHAT)
    assert (got.outcome, got.words, got.finishes, got.json["object"]) == ("partial", 15, ["length"], "chat.completion")
    assert got.json["usage"]["completion_tokens"] == 15 and got.json["x_budget"]["usage"] == "estimated"
    assert got.header("content-type") == "application/json" and got.header("content-length") == str(len(got.body))


@pytest.mark.parametrize("length", [3, 1000])
async def test_a_usage_chunk_comes_only_when_asked_for(length):
    rig = rig_for(Llm(length=length))
    plain = await rig.call(GENERATE, STREAM)
    asked = await rig.call(GENERATE, STREAM | {"stream_options": {"include_usage": True}})
    assert all(event["choices"] for event in plain.events[:-1])
    assert asked.events[-2]["usage"]["completion_tokens"] == asked.words


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_each_unfinished_choice_is_ended(body):
    rig = rig_for(streams(HELLO, chunk({"content": "Hi"}, "stop", index=1), then=hangs))
    got = await rig.call(GENERATE, body | {"n": 3})
    assert sorted(got.finishes) == ["length", "length", "stop"] and got.text == "HelloHi"


@pytest.mark.parametrize(
    ("extra", "events"),
    [
        ({"response_format": {"type": "json_object"}}, [chunk({"content": '{"a'})]),
        ({"tools": TOOLS, "tool_choice": "required"}, [CALLING]),
        ({"tools": TOOLS}, [HELLO, CALLING]),
    ],
)
async def test_what_is_useless_in_part_comes_whole_or_fails(extra, events):
    rig = rig_for(streams(*events, then=hangs), fallback=SORRY)
    streamed = await rig.call(GENERATE, STREAM | extra)
    assert streamed.events[-1]["error"]["code"] == "deadline_exceeded" and not streamed.finishes
    assert rig.last_line["outcome"] == "timeout"
    rig.upstream.handler = lambda seen: (streams(*events, then=hangs) if "stream" in seen.json else hangs)(seen)
    assert (await rig.call(GENERATE, CHAT | extra)).text == "Sorry."


@pytest.mark.parametrize(
    ("extra", "events"),
    [
        ({"tools": TOOLS, "stream": True}, [HELLO]),
        ({"tools": TOOLS, "tool_choice": "none"}, [HELLO]),
        ({}, [chunk({"reasoning": "Hmm"}), HELLO]),
    ],
)
async def test_plain_text_beside_tools_or_after_reasoning_may_be_cut(extra, events):
    got = await (rig := rig_for(streams(*events, then=hangs))).call(GENERATE, CHAT | extra)
    assert (rig.last_line["outcome"], got.text) == ("partial", "Hello")


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_partial_false_gives_the_whole_answer_or_the_fallback(body):
    model = Llm()
    rig = rig_for(model, partial=False, fallback=SORRY, tokens={"ms_per_token": 10})
    assert (await rig.call(GENERATE, body)).text == "Sorry." and "max_tokens" not in rig.seen[0].json
    model.length = 20
    assert (await rig.call(GENERATE, body)).words == 20


@pytest.mark.parametrize("ending", [breaks, None])
async def test_an_upstream_that_breaks_off_never_gets_a_tidy_ending(ending):
    rig = rig_for(streams(HELLO, b'data: {"id": "c1", "cho', then=ending))
    streamed = await rig.call(GENERATE, STREAM)
    assert (streamed.text, streamed.finishes, rig.last_line["outcome"]) == ("Hello", [], "error")
    assert streamed.events[-1]["error"]["code"] == "upstream_broke_off"
    assert (await rig.call(GENERATE, CHAT)).status == 502


async def test_an_error_event_is_passed_on_without_the_done_that_follows_it():
    error = {"error": {"message": "The engine died.", "code": 500}}
    rig = rig_for(streams(HELLO, error, "[DONE]"))
    assert (await rig.call(GENERATE, STREAM)).events[-1] == error and rig.last_line["outcome"] == "error"
    unstreamed = await rig.call(GENERATE, CHAT)
    assert (unstreamed.status, unstreamed.json) == (500, error)


@pytest.mark.parametrize(("code", "status", "outcome"), [(400, 400, "ok"), (503, 503, "error"), ("odd", 502, "error")])
async def test_an_error_event_before_any_token_becomes_a_status(code, status, outcome):
    got = await rig_for(streams({"error": {"message": "No.", "code": code}}, "[DONE]")).call(GENERATE, STREAM)
    assert (got.status, got.outcome, got.json["error"]["message"]) == (status, outcome, "No.")


async def test_a_last_event_with_no_blank_line_counts():
    got = await rig_for(streams(HELLO, chunk({}, "stop"), b"data: [DONE]")).call(GENERATE, STREAM)
    assert got.events[-2:] == [chunk({}, "stop"), "[DONE]"]


def calling(call_id, arguments):
    return chunk({"tool_calls": [{"index": 0, "id": call_id, "function": {"name": "look_up", "arguments": arguments}}]})


@pytest.mark.parametrize(
    "events",
    [
        [HELLO, "odd"],
        [HELLO, "[DONE]"],
        [CALLING, chunk({}, "tool_calls"), USAGE, "[DONE]"],
        [calling("a", "{}"), calling("b", ""), chunk({}, "tool_calls"), USAGE, "[DONE]"],
        [chunk({"thinking": "one"}), chunk({"thinking": " two"}), HELLO, chunk({}, "stop"), USAGE, "[DONE]"],
    ],
)
async def test_a_stream_that_cannot_be_assembled_faithfully_is_asked_for_again_unstreamed(events):
    rig = rig_for(lambda seen: (streams(*events) if "stream" in seen.json else Llm(length=3))(seen))
    for _ in range(3):
        got = await rig.call(GENERATE, CHAT)
        assert (got.words, got.outcome, rig.seen[-1].json, rig.in_flight) == (3, "ok", CHAT, 0)
    assert len(rig.seen) == 4


async def test_a_tool_call_is_assembled_from_its_fragments():
    rest = chunk({"tool_calls": [{"index": 0, "function": {"arguments": '": 1}'}}]})
    got = await rig_for(streams(CALLING, rest, chunk({}, "tool_calls"), USAGE, "[DONE]")).call(GENERATE, CHAT)
    calls = [{"id": "t", "function": {"name": "look_up", "arguments": '{"a": 1}'}}]
    assert got.json["choices"][0]["message"] == {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("error", [b'error: {"code": 500}\n\n', b'event: error\ndata: {"message": "No."}\n\n'])
async def test_an_error_that_clients_would_overlook_is_made_one_that_they_raise_on(error):
    rig = rig_for(streams(HELLO, error, "[DONE]"))
    assert (await rig.call(GENERATE, STREAM)).events[-1]["error"]["code"] == "upstream_error"
    assert (await rig.call(GENERATE, CHAT)).status == (500 if b"500" in error else 502)


async def test_usage_that_misses_the_deadline_does_not_end_streaming():
    rig = rig_for(streams(HELLO, chunk({}, "stop"), then=hangs))
    for _ in range(3):
        await rig.call(GENERATE, CHAT)
    assert all(seen.json["stream"] for seen in rig.seen)


@pytest.mark.parametrize("extra", [{"logprobs": True}, {"echo": True}, {"return_token_ids": True}])
async def test_what_a_stream_would_not_reproduce_is_not_streamed(extra):
    rig = rig_for(Llm(length=3))
    await rig.call(GENERATE, CHAT | extra)
    assert rig.seen[0].json == CHAT | extra
