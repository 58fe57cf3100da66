"""With `finish`, a shortened answer ends where a reader would, streamed or not, on every API."""

import json

import pytest
from openai.types.responses import Response

from gateway.protocols.generation.prose import end_text
from tests.support.apis import APIS, Speaker, read
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import TOOLS, chunk, hangs, streams, words
from tests.support.writer import Writer, sentences, story, text_of

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
CAP_FIRST = {"ms_per_token": 27, "ttft_ms": 30}
APOLOGY = [{"static": {"text": "Sorry."}}]


def finishing(budget_ms, server, **stage):
    return Rig(one_stage("openai", budget_ms, **({"finish": {}} | stage)), server)


@BOTH_WAYS
@pytest.mark.parametrize(("tokens", "cause", "kept"), [(True, "deadline_exceeded", 96), (CAP_FIRST, "cap", 36)])
async def test_a_shortened_answer_ends_at_its_last_sentence_and_says_so(stream, tokens, cause, kept):
    rig = finishing(1020, Writer(), tokens=tokens)
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert (got.text, got.finishes, got.note) == (text_of(kept), ["length"], {"cut": cause, "ending": "sentence"})
    assert got.took <= 1020 and rig.last_line["outcome"] == "partial"
    assert rig.metric("decisions_total", action="ending") == 1


@BOTH_WAYS
@pytest.mark.parametrize("tokens", [True, CAP_FIRST], ids=["cut", "cap"])
@pytest.mark.parametrize("api", APIS)
async def test_every_api_gets_a_valid_answer_with_the_readable_text(api, tokens, stream):
    if api == "generate" and not stream and tokens is True:
        tokens = CAP_FIRST  # Triton's unstreamed answers are only capped
    kind, path, body = APIS[api].request(stream)
    rig = Rig(one_stage(kind, 1020, finish={"notice": " [more]"}, tokens=tokens), Speaker(api, sentences(600)))
    said = read(api, await rig.call(path, body))
    kept = said.text.removesuffix(" [more]")
    assert kept != said.text and kept == text_of(len(kept.split())) and len(kept.split()) % 6 == 0
    assert said.is_at_limit and said.note["ending"] == "sentence" and len(said.ids) <= 1


async def test_the_events_that_restate_a_response_have_the_readable_text():
    kind, path, body = APIS["responses"].request(True)
    rig = Rig(one_stage(kind, 1020, finish={}, tokens=CAP_FIRST), Speaker("responses", sentences(600)))
    events = (await rig.call(path, body)).events
    (done,) = (event["text"] for event in events if event["type"] == "response.output_text.done")
    assert done == text_of(36) == Response.model_validate(events[-1]["response"]).output_text
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


async def test_the_usage_counts_the_tokens_that_were_given_up():
    rig = finishing(1020, Writer(), tokens=CAP_FIRST)
    got = await rig.call(GENERATE, story(600, stream=True, stream_options={"include_usage": True}))
    assert got.events[-2]["usage"]["completion_tokens"] == rig.seen[0].json["max_tokens"] > got.words
    assert "usage" not in got.note


async def test_a_stream_flows_token_by_token_until_its_end_is_near():
    got = await finishing(2000, Writer()).call(GENERATE, story(600, stream=True))
    gaps = [(before, after - before) for before, after in zip(got.arrivals, got.arrivals[1:], strict=False)]
    assert got.arrivals[0] == pytest.approx(30) and all(gap < 11 for at, gap in gaps if at < 1500)
    assert max(gap for _, gap in gaps) == pytest.approx(60, abs=11)


async def test_a_whole_stream_is_unchanged_although_it_was_held():
    direct, held = [
        await finishing(600, Writer(), finish=on).call(GENERATE, story(50, stream=True)) for on in (None, {})
    ]
    assert [event["choices"] for event in held.events[:-1]] == [event["choices"] for event in direct.events[:-1]]
    assert held.took == pytest.approx(direct.took) and len(held.arrivals) < len(direct.arrivals)


@BOTH_WAYS
@pytest.mark.parametrize("budget_ms", range(400, 480, 10))
async def test_a_table_ends_at_a_row(stream, budget_ms):
    rows = ["| Item | Cost |\n|---|---|\n", *["| Tea", " | 1", ",", "2", "50", " |", "\n"] * 99]
    rig = finishing(budget_ms, Writer(tokens=lambda _: rows), finish={"notice": " [more]"})
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert got.text.replace("\n\n\n", "\n\n").endswith("| Tea | 1,250 |\n\n[more]")


@BOTH_WAYS
async def test_an_open_fence_is_closed_before_the_notice(stream):
    code = ["Run this:\n\n```python\n", *["total", " +=", " step", "(", ")\n"] * 99]
    rig = finishing(500, Writer(tokens=lambda _: code), finish={"notice": " [more]"})
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert got.text.endswith("total += step()\n```\n\n[more]") and got.note["ending"] == "line"


@pytest.mark.parametrize("digits", ["12", "١٢", ("12", " 5")])
async def test_a_stream_that_stalls_long_before_its_deadline_never_shows_part_of_a_number(digits):
    parts = ["We", " have", " sent", " you", " a", " refund", " for", " order", " " + digits[0], digits[1]]
    raw = [b"data: %b\n\n" % json.dumps(each, ensure_ascii=False).encode() for each in words(*parts)]
    got = await finishing(5000, streams(*raw, then=hangs)).call(GENERATE, story(9, stream=True))
    assert got.text == "We have sent you a refund for order" and got.finishes == ["length"]


@BOTH_WAYS
async def test_a_few_words_are_no_answer(stream):
    rig = finishing(300, server := Writer(), fallback=APOLOGY)
    await rig.call(GENERATE, story(24))
    server.ttft = 265
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert (got.outcome, got.text, rig.last_line["error"]) == ("static", "Sorry.", "no_answer_text")


@BOTH_WAYS
@pytest.mark.parametrize("body", [story(16), story(600, max_tokens=15)], ids=["whole", "at its own limit"])
async def test_an_answer_that_the_gateway_did_not_shorten_is_left_alone(body, stream):
    got = await finishing(400, Writer(), finish={"notice": " [more]"}).call(GENERATE, body | {"stream": stream})
    assert got.words == body.get("max_tokens", 16) and not got.note and got.outcome == "ok"


@BOTH_WAYS
@pytest.mark.parametrize("opening", ['{"steps": [', "[0, ", 'One moment. <tool_call>{"steps": ['])
async def test_json_that_only_the_prompt_asked_for_is_not_edited(stream, opening):
    tokens = [opening, *['"Go on. Then', ' stop", '] * 99]
    rig = finishing(300, Writer(tokens=lambda _: tokens), finish={"notice": " [more]"})
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert got.text == "".join(tokens[:27]) and got.note == {"cut": "deadline_exceeded"}


async def test_text_that_leads_up_to_a_tool_call_passes_whole():
    call = {"tool_calls": [{"index": 0, "id": "t", "function": {"name": "look_up", "arguments": "{}"}}]}
    server = streams(*words("Let", " me", " see", " order", " 12"), chunk(call), chunk({}, "tool_calls"), "[DONE]")
    got = await finishing(200, server).call(GENERATE, story(9, stream=True, tools=TOOLS))
    assert (got.text, got.finishes, len(got.events)) == ("Let me see order 12", ["tool_calls"], 8)


@BOTH_WAYS
async def test_a_sentence_of_the_reasoning_is_no_place_to_end(stream):
    tokens = ["<think>", " Let", " me", " see.", "</think>", *["Well", " now"], *[""] * 600]
    rig = finishing(500, Writer(tokens=lambda _: tokens), fallback=APOLOGY, tokens={"ms_per_token": 10})
    assert (await rig.call(GENERATE, story(600, stream=stream))).text == "Sorry."


async def test_what_was_held_is_sent_before_the_error_of_a_stream_that_cannot_go_on():
    rig = finishing(500, Writer(faults=[("break", 20), ("break", 0)]))
    got = await rig.call(GENERATE, story(600, stream=True))
    assert got.words == 20 and "error" in got.events[-1]


async def test_a_few_words_after_reasoning_that_was_sent_end_in_an_error():
    got = await finishing(300, Writer(thinks=24)).call(GENERATE, story(600, stream=True))
    assert not got.finishes and got.events[-1]["error"]["code"] == "no_answer_text"


@pytest.mark.parametrize("tokens", [sentences, lambda _: ["1"] * 600], ids=["prose", "digits"])
async def test_a_first_token_that_has_a_deadline_is_never_held(tokens):
    rig = finishing(100, Writer(per_token=50, tokens=tokens), until="first_token", stream_ms=2000)
    assert [(await rig.call(GENERATE, story(600, stream=True))).arrivals[0] for _ in "ab"] == pytest.approx([30, 30])


@pytest.mark.parametrize(
    ("length", "kept"), [(8, ["It left. [more]", ""]), (17, ["It left. It", " came. [more]"])], ids=["first", "last"]
)
def test_an_answer_in_several_blocks_ends_in_the_right_one(length, kept):
    whole = {"content": [{"type": "text", "text": "It left. It"}, {"type": "text", "text": " came. Order 1"}]}
    end_text(whole, "It left. It came. Order 1", length, " [more]")
    assert [block["text"] for block in whole["content"]] == kept
