"""Ollama's own API, from what a real one sent."""

import json

import pytest
from ollama import ChatResponse, GenerateResponse

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import (
    CHAT,
    ENDING,
    STREAM,
    TOOLS,
    answers,
    breaks,
    chunk,
    completion,
    hangs,
    recording,
    streams,
    words,
)

API_CHAT = "/p/s/api/chat"
LINES = recording("ollama", "api-chat")[3]
both_ways = pytest.mark.parametrize("stream", [None, False])


def rig_for(handler, **stage):
    return Rig(one_stage("openai", 600, **stage), handler)


def lines(*events, then=None):
    return streams(*events, then=then, content_type="application/x-ndjson")


def read(got, shape=ChatResponse):
    return [shape.model_validate_json(line) for line in got.body.splitlines()]


@pytest.mark.parametrize(
    ("stated", "sent"),
    [
        ({}, {"num_predict": 63}),
        ({"options": {"num_predict": -2, "seed": 1}}, {"num_predict": 63, "seed": 1}),
        ({"options": {"num_predict": 5}}, {"num_predict": 5}),
        ({"format": "json"}, None),
        ({"tools": TOOLS}, None),
    ],
)
async def test_the_cap_goes_in_its_options(stated, sent):
    rig = rig_for(answers(), tokens={"ms_per_token": 10})
    await rig.call(API_CHAT, CHAT | stated)
    assert rig.seen[0].json.get("options") == sent


@both_ways
@pytest.mark.parametrize(("name", "shape"), [("api-chat", ChatResponse), ("api-generate", GenerateResponse)])
async def test_it_is_cut_in_its_own_shape(stream, name, shape):
    path, body, _, events = recording("ollama", name)
    got = await rig_for(lines(*events[:3], then=hangs)).call("/p/s" + path, body | {"stream": stream})
    parts = read(got, shape)
    text = "".join(part.message.content if shape is ChatResponse else part.response for part in parts)
    assert (text, parts[-1].done, parts[-1].done_reason) == ("The capital of", True, "length")
    assert len(parts) == (1 if stream is False else 4) and b'"x_budget":{"cut":"deadline_exceeded"' in got.body


@both_ways
async def test_its_thinking_is_no_answer_and_an_apology_has_its_shape(stream):
    thought = json.dumps({"message": {"role": "assistant", "content": "", "thinking": "Hmm"}, "done": False})
    rig = rig_for(lines(thought.encode() + b"\n", then=hangs), fallback=[{"static": {"text": "Sorry."}}])
    got = await rig.call(API_CHAT, CHAT | {"stream": stream})
    assert (read(got)[0].message.content, read(got)[-1].done_reason) == ("Sorry.", "stop")
    assert ("ndjson" in got.header("content-type")) is (stream is None) and b'"fallback":"static"' in got.body


async def test_errors_are_strings_under_error():
    rig = rig_for(lines(LINES[0], b'{"error": "The runner died."}\n'))
    unstreamed = await rig.call(API_CHAT, CHAT | {"stream": False})
    assert (unstreamed.status, unstreamed.json) == (500, {"error": "The runner died."})
    for rig.upstream.handler in (hangs, lines(LINES[0], then=breaks)):
        assert json.loads((await rig.call(API_CHAT, CHAT)).body.splitlines()[-1])["error"].startswith("Stage p/s")


async def test_an_answer_is_stored_either_way_and_served_either_way():
    rig = rig_for(lines(*LINES), cache={"ttl_s": 60})
    got = [await rig.call(API_CHAT, CHAT | {"stream": stream}) for stream in (True, False, True)]
    assert len({"".join(part.message.content for part in read(each)) for each in got}) == len(rig.seen) == 1


async def test_the_last_call_offers_no_tools_since_there_is_no_tool_choice():
    rig = rig_for(lines(*LINES), last_call_ms=900)
    await rig.call(API_CHAT, CHAT | {"tools": TOOLS})
    assert rig.seen[0].json == CHAT


@pytest.mark.parametrize(("body", "stage"), [(CHAT, {}), (STREAM, {}), (CHAT, {"partial": False})])
async def test_a_server_that_ignores_tool_choice_is_asked_without_the_tools_from_then_on(body, stage):
    async def handler(seen):
        calls = (
            {"tool_calls": [{"id": "t", "function": {"name": "f", "arguments": "{}"}}]} if "tools" in seen.json else {}
        )
        stream = streams(chunk(calls) if calls else words("Four")[0], *ENDING)
        await (stream if seen.json.get("stream") else answers(completion("" if calls else "Four", **calls)))(seen)

    rig = rig_for(handler, last_call_ms=900, **stage)
    assert [(await rig.call(GENERATE, body | {"tools": TOOLS})).text for _ in range(2)] == ["Four"] * 2
    assert [seen.json.get("tool_choice") for seen in rig.seen] == ["none", None, None] and rig.in_flight == 0


async def test_a_call_to_an_unknown_stage_is_refused_in_its_shape_too():
    assert (await rig_for(hangs).call("/p/typo/api/chat", CHAT)).json["error"].startswith("There is no stage")
