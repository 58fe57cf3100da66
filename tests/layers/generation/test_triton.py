import json

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers, breaks, hangs, streams

GENERATE = "/p/s/v2/models/m/generate"
STREAMING = {"text_input": "Hi", "parameters": {"stream": True, "max_tokens": 900}}
WORD = {"model_name": "m", "model_version": "1", "text_output": " word"}
CAP = 50


def rig_for(handler, **stage):
    return Rig(one_stage("triton", 600, tokens={"ms_per_token": 10, "ttft_ms": 30}, **stage), handler)


@pytest.mark.parametrize(
    ("stated", "sent"),
    [
        ({"parameters": {"max_tokens": 900}}, {"parameters": {"max_tokens": CAP}}),
        ({"max_tokens": 900}, {"max_tokens": CAP}),
        ({"sampling_param_max_tokens": 900}, {"sampling_param_max_tokens": CAP}),
        ({"sampling_parameters": '{"max_tokens": 900}'}, {"sampling_parameters": f'{{"max_tokens":{CAP}}}'}),
        ({"max_tokens": 5}, {"max_tokens": 5}),
        ({}, {}),
        ({"max_tokens": 900, "guided_decoding_guide": "{}"}, {"max_tokens": 900, "guided_decoding_guide": "{}"}),
    ],
)
async def test_the_limit_is_lowered_where_each_back_end_reads_it(stated, sent):
    rig = rig_for(answers(WORD))
    got = await rig.call(GENERATE, {"text_input": "Hi"} | stated)
    assert (rig.seen[0].json, got.json, got.outcome) == ({"text_input": "Hi"} | sent, WORD, "ok")


@pytest.mark.parametrize("text", [" word" * CAP, "灯" * (CAP // 3 + 1)])
async def test_an_answer_that_may_have_filled_the_cap_is_partial(text):
    got = await rig_for(answers(WORD | {"text_output": text})).call(GENERATE, {"max_tokens": 900})
    assert got.outcome == "partial"


async def test_a_stream_ends_with_its_body_or_is_cut_with_a_reason():
    rig = rig_for(streams(WORD, WORD))
    assert (await rig.call(GENERATE + "_stream", STREAMING)).events == [WORD, WORD] and rig.last_line["outcome"] == "ok"
    rig.upstream.handler = streams(WORD, WORD, then=hangs)
    cut = await rig.call(GENERATE + "_stream", STREAMING)
    assert (cut.events[-1]["finish_reason"], rig.last_line["outcome"]) == ("length", "partial")


@pytest.mark.parametrize("handler", [streams(WORD, then=breaks), streams(WORD, b'data: {"text_out')])
async def test_a_broken_stream_ends_with_an_error_string(handler):
    got = await rig_for(handler).call(GENERATE + "_stream", STREAMING)
    assert "p/s" in got.events[-1]["error"]


async def test_static_text_fits_both_routes():
    rig = rig_for(hangs, fallback=[{"static": {"text": "Sorry."}}])
    assert (await rig.call(GENERATE, {})).json["text_output"] == "Sorry."
    assert json.loads((await rig.call(GENERATE + "_stream", STREAMING)).body[6:])["text_output"] == "Sorry."


@pytest.mark.parametrize("token", [" word", " lighthouse", " the", "灯"])
async def test_generate_settles_on_a_cap_that_fits_although_no_token_is_counted(token):
    async def writer(seen):
        count = seen.json["max_tokens"]
        await answers(WORD | {"text_output": token * count}, after=20 * count)(seen)

    rig = rig_for(writer)
    results = [await rig.call(GENERATE, {"max_tokens": 900}) for _ in range(12)]
    assert {got.outcome for got in results[2:]} == {"partial"}
    assert rig.seen[-1].json["max_tokens"] >= (24 if token.isascii() else 12)  # 29 had time


async def test_the_cap_leaves_room_for_a_thinking_budget():
    rig = rig_for(answers(WORD))
    await rig.call(GENERATE, {"parameters": {"max_tokens": 900, "thinking_token_budget": 70}})
    assert rig.seen[0].json["parameters"]["max_tokens"] == 70 + CAP
