"""With `finish`, a stream that breaks goes on elsewhere, and the caller sees one answer."""

import asyncio

import pytest

from gateway.protocols.generation.continuation import PROBE, new_text
from tests.support.apis import APIS, Speaker, read
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import THREE, TWO, by_host, host, poisson
from tests.support.upstreams import TOOLS, answers, breaks, chunk, hangs, streams, unreachable, words
from tests.support.virtual_time import pause
from tests.support.writer import Writer, sentences, story, text_of

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
COUNTED = {"stream": True, "stream_options": {"include_usage": True}}


def replicas(server, budget_ms=3000, **stage):
    return Rig(one_stage("openai", budget_ms, **({"upstream": TWO, "finish": {}} | stage)), server)


def in_turn(*handlers):
    waiting = list(handlers)
    return lambda seen: waiting.pop(0)(seen)


@BOTH_WAYS
@pytest.mark.parametrize("fault", ["break", "abort", "stall"])
async def test_another_replica_goes_on_from_the_text_so_far(fault, stream):
    rig = replicas(Writer(faults=[(fault, 21)]), idle_ms=300)
    got = await rig.call(GENERATE, story(64, stream=stream))
    assert (got.text, got.finishes, got.note) == (text_of(64), ["stop"], {"continued": 1})
    assert {host(seen) for seen in rig.seen} == {"a", "b"} and rig.in_flight == 0
    assert rig.seen[1].json["messages"][-1] == {"role": "assistant", "content": "".join(sentences(64)[:21])}
    line = rig.last_line
    assert (line["outcome"], line["tokens"], line["first_token_ms"], line.get("error")) == ("ok", 64, 30, None)
    assert [attempt["role"] for attempt in line["attempts"]] == ["first", "retry"]
    assert rig.metric("decisions_total", action="continue") == 1


@BOTH_WAYS
@pytest.mark.parametrize("api", APIS)
async def test_every_api_shows_one_answer(api, stream):
    kind, path, body = APIS[api].request(stream or api == "generate")
    rig = Rig(one_stage(kind, 3000, upstream=TWO, finish={}), Speaker(api, sentences(40), breaks_at=15))
    said = read(api, await rig.call(path, body))
    assert (said.text, said.is_at_limit, said.note["continued"]) == (text_of(40), False, 1)
    assert len(said.ids) <= 1 and len(rig.seen) == 2


@pytest.mark.parametrize(("body", "is_estimated"), [({}, False), (COUNTED, True)], ids=["unstreamed", "streamed"])
async def test_the_usage_is_that_of_one_answer(body, is_estimated):
    got = await replicas(Writer(faults=[("break", 21), ("break", 9)]), upstream=THREE).call(GENERATE, story(64, **body))
    usage = (got.events[-2] if body else got.json)["usage"]
    assert usage == {"prompt_tokens": 10, "completion_tokens": 64, "total_tokens": 74} and got.text == text_of(64)
    assert got.note == {"continued": 2} | ({"usage": "estimated"} if is_estimated else {})


@BOTH_WAYS
@pytest.mark.parametrize(("breaks_at", "requests"), [(21, 2), (30, 1)])
async def test_the_callers_own_limit_covers_both_parts(stream, breaks_at, requests):
    server = Writer(faults=[("break", breaks_at)])
    dies_at_the_end = streams(*words(*sentences(64)[:30]), then=breaks)
    rig = replicas(server if requests == 2 else dies_at_the_end)
    got = await rig.call(GENERATE, story(64, stream=stream, max_tokens=30))
    assert (got.text, got.finishes, rig.last_line["outcome"]) == (text_of(30), ["length"], "ok")


@BOTH_WAYS
@pytest.mark.parametrize("tokens", [True, {"ms_per_token": 20}], ids=["cut", "cap"])
async def test_a_continuation_that_runs_out_of_time_ends_readably(stream, tokens):
    rig = replicas(Writer(faults=[("break", 9)]), 1000, tokens=tokens)
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert got.text == text_of(got.words) and got.words % 6 == 0 and got.words >= 48 and got.finishes == ["length"]
    assert got.note.keys() == {"continued", "cut", "ending"} and rig.last_line["outcome"] == "partial"


async def test_a_server_that_starts_again_in_the_same_words_shows_nothing_twice():
    got = await replicas(Writer(continues=False, faults=[("break", 21)])).call(GENERATE, story(64, stream=True))
    assert (got.text, got.finishes) == (text_of(64), ["stop"])


async def test_a_limit_that_was_spent_on_repeating_is_not_passed_off_as_the_callers():
    rig = replicas(Writer(continues=False, faults=[("break", 9)]))
    got = await rig.call(GENERATE, story(64, stream=True, max_tokens=30))
    assert text_of(64).startswith(got.text) and not got.finishes and "error" in got.events[-1]


@pytest.mark.parametrize(
    "second",
    [
        streams(*words("Sure", ", here", " it is."), chunk({}, "stop"), "[DONE]"),
        streams(chunk({"tool_calls": [{"index": 0, "id": "t", "function": {"name": "f"}}]})),
        answers({"error": {"message": "No."}}, status=400),
        answers(status=500),
        unreachable,
    ],
    ids=["a new answer", "a tool call", "400", "500", "unreachable"],
)
async def test_a_stream_that_cannot_go_on_ends_in_an_error_after_its_text(second):
    first = streams(*words("The", " parcel", " left", " the"), then=breaks)
    rig = replicas(lambda seen: (second if b"assistant" in seen.body else first)(seen))
    got = await rig.call(GENERATE, story(64, stream=True))
    assert got.text == "The parcel left the" and got.events[-1]["error"]["code"] == "upstream_broke_off"
    assert rig.metric("decisions_total", action="no_continue") == 1 and rig.in_flight == 0


async def test_a_continuation_that_never_begins_leaves_the_text_so_far():
    rig = replicas(in_turn(Writer(faults=[("break", 15)]), hangs), 1000)
    got = await rig.call(GENERATE, story(64))
    assert (got.text, got.outcome) == (text_of(12), "partial") and got.took <= 1000


async def test_a_request_that_breaks_every_replica_is_given_up():
    rig = replicas(Writer(faults=[("break", 5)] * 9), upstream=THREE)
    got = await rig.call(GENERATE, story(64, stream=True))
    assert "error" in got.events[-1] and len(rig.seen) == 3


@pytest.mark.parametrize(
    ("more", "stage"),
    [
        ({"response_format": {"type": "json_object"}}, {}),
        ({"n": 2}, {}),
        ({"logprobs": True}, {}),
        ({}, {"finish": None}),
    ],
)
async def test_only_one_plain_text_is_continued_and_only_with_finish(more, stage):
    rig = replicas(Writer(faults=[("break", 21)]), **stage)
    got = await rig.call(GENERATE, story(64, stream=True, **more))
    assert "error" in got.events[-1] and len(rig.seen) == 1


async def test_a_tool_call_that_has_begun_is_not_continued():
    rig = replicas(streams(chunk({"tool_calls": [{"index": 0, "id": "t", "function": {"name": "f"}}]}), then=breaks))
    got = await rig.call(GENERATE, story(64, stream=True, tools=TOOLS))
    assert "error" in got.events[-1] and len(rig.seen) == 1


async def test_a_thought_that_breaks_is_begun_again_and_shown_once():
    got = await replicas(Writer(thinks=20, faults=[("break", 10)])).call(GENERATE, story(12, stream=True))
    assert got.text == text_of(12) and got.body.count(b"hm") == 10


async def test_a_stream_goes_on_after_its_first_tokens_deadline_but_not_past_stream_ms():
    rig = replicas(Writer(faults=[("break", 50)]), 100, until="first_token", stream_ms=1000)
    got = await rig.call(GENERATE, story(600, stream=True))
    assert got.note["continued"] == 1 and got.note["cut"] == "stream_exceeded" and got.took == pytest.approx(1030)


async def test_a_continued_answer_is_not_stored():
    rig = replicas(Writer(faults=[("break", 5)]), cache={"ttl_s": 60})
    assert [(await rig.call(GENERATE, story(12))).outcome for _ in range(3)] == ["ok", "ok", "cached"]


async def test_a_caller_that_leaves_during_a_continuation_leaves_nothing_running():
    for leave_after in (100, 200):
        rig = replicas(Writer(faults=[("break", 5)]))
        await rig.call(GENERATE, story(64, stream=True), leave_after=leave_after)
        await pause(1)
        assert len(rig.seen) == 2 and all(seen.task.done() for seen in rig.seen) and rig.in_flight == 0


async def test_stopping_the_gateway_does_not_wait_for_a_continuation():
    rig = replicas(in_turn(Writer(faults=[("break", 15)]), hangs))
    asked = asyncio.create_task(rig.call(GENERATE, story(64, stream=True)))
    await pause(500)
    for handler in rig.proxy._handlers:
        handler.end_stream()
    got = await asked
    assert got.note["cut"] == "gateway_stopping" and got.took == pytest.approx(500, abs=2)


async def test_killing_one_of_two_replicas_under_load_fails_no_stream():
    servers = {"a": Writer(ttft=100), "b": Writer(ttft=100)}
    rig = replicas(lambda seen: by_host(**servers)(seen))

    async def kill():
        await pause(2000)
        servers["a"] = unreachable
        for seen in (seen for seen in rig.seen if host(seen) == "a" and seen.stop()):
            seen.drop()

    results, _ = await asyncio.gather(poisson(40, 4, lambda _: rig.call(GENERATE, story(64, stream=True))), kill())
    assert {got.text for got in results} == {text_of(64)} and sum("continued" in got.note for got in results) > 5


def breaking(shown, *rest, continues):
    """Breaks after `shown`, and then writes `rest`. To the probe it answers as such a server would."""

    def handler(seen):
        if b"assistant" not in seen.body:
            return streams(*words(shown), then=breaks)(seen)
        said = [" lazy" if continues else "Sure"] if PROBE.encode() in seen.body else rest
        return streams(*words(*said), chunk({}, "stop"), "[DONE]")(seen)

    return handler


@pytest.mark.parametrize(
    ("shown", "rest"),
    [
        ("It is Java", "Script."),
        ("1", "10 dollars."),
        ("It left.", " Next"),
        ("包裹已经", "发出"),
        ("See `get", "Name`"),
    ],
)
async def test_an_opening_that_leaves_doubt_is_joined_once_a_probe_has_shown_that_the_server_goes_on(shown, rest):
    rig = replicas(breaking(shown, *rest, continues=True))
    assert [(await rig.call(GENERATE, story(9, stream=True))).text for _ in range(2)] == [shown + rest] * 2
    assert sum(PROBE.encode() in seen.body for seen in rig.seen) == 1 and rig.in_flight == 0


@pytest.mark.parametrize("shown", ["The refund is 12 and I", "```py\nreturn sorted(all)", "包裹已经"])
@pytest.mark.parametrize("rest", ["Sure!", " Sure!", "**Answer**", "1. Wait.", "好的"])
async def test_a_new_answer_is_never_joined_on(shown, rest):
    got = await replicas(breaking(shown, rest, continues=False)).call(GENERATE, story(9, stream=True))
    assert got.text == shown and "error" in got.events[-1]


@BOTH_WAYS
async def test_a_stall_that_cannot_be_continued_is_still_cut(stream):
    again = streams(*words("Sure", " thing."), chunk({}, "stop"), "[DONE]")
    rig = replicas(in_turn(Writer(faults=[("stall", 12)]), again, again), idle_ms=200)
    got = await rig.call(GENERATE, story(64, stream=stream))
    assert (got.text, got.note) == (text_of(12), {"cut": "idle_exceeded", "ending": "sentence"})


@pytest.mark.parametrize("shown", ['{"items": "a', "Wait. <tool_call>{"])
async def test_json_that_only_the_prompt_asked_for_is_not_continued(shown):
    rig = replicas(breaking(shown, "b", continues=True))
    assert "error" in (await rig.call(GENERATE, story(9, stream=True))).events[-1] and len(rig.seen) == 1


@pytest.mark.parametrize(
    ("shown", "written", "goes_on", "added"),
    [
        ("It left the dep", "ot today", True, "ot today"),
        ("It left.\n\n", "\n\nNext", True, "Next"),
        ("It left the ", " depot", True, "depot"),
        ("ha", " ha ha", True, " ha ha"),
        ("it left the depot on Monday and", "it left", True, ""),
        ("it left the depot on Monday and", "it left the depot on Monday and then", True, " then"),
        ("It left the", "It le", False, ""),
        ("It left the", "It left the depot", False, " depot"),
        ("It left the", "It left on", False, None),
    ],
)
def test_what_a_continuation_adds(shown, written, goes_on, added):
    assert new_text(shown, written, goes_on=goes_on, is_over=False) == added
