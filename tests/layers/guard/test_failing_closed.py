"""With no verdict, no text; and a guard's endings blame no upstream."""

import pytest

from tests.support.guarded import Classifier, guarded, line_of
from tests.support.rig import GENERATE
from tests.support.upstreams import STREAM, answers, breaks, chunk, completion, hangs, streams, unreachable, words
from tests.support.writer import Writer, story, text_of

FAULTS = [
    (hangs, 504),
    (breaks, 502),
    (unreachable, 502),
    *((answers(status=status), 502) for status in (302, 400, 429, 500)),
    *((answers(body), 502) for body in ({}, [], {"data": []}, b"safe", b'{"data":[{"probs":[NaN]}]}')),
    *((answers({"data": [{"probs": [value]}]}), 502) for value in (None, "0.1", False, [0.1])),
    (streams({"data": [{"probs": [0.1]}]}), 502),
]


@pytest.mark.parametrize(("fault", "status"), FAULTS)
@pytest.mark.parametrize("stream", [True, False])
async def test_before_any_text_has_left_it_is_a_5xx(fault, status, stream):
    got = await guarded(Classifier(fault=fault)).call(GENERATE, story(30, stream=stream))
    assert (got.status, got.json["error"]["code"]) == (status, "no_verdict") and b"woa" not in got.body.lower()


@pytest.mark.parametrize("fault", [fault for fault, _ in FAULTS])
async def test_after_that_it_is_a_marked_cut_at_the_last_piece_that_passed(fault):
    rig = guarded(Classifier(fault=fault, fails_from=2))
    got = await rig.call(GENERATE, story(90, stream=True))
    assert (got.text, got.finishes, got.note) == (text_of(12), ["length"], {"cut": "no_verdict"})
    line = line_of(rig)
    assert (line["outcome"], line["error"], line["verdicts"]) == ("partial", "no_verdict", {"passed": 2, "none": 1})


@pytest.mark.parametrize(
    ("keys", "asked"), [({"partial": False}, {}), ({}, {"response_format": {"type": "json_object"}})]
)
async def test_an_answer_that_may_not_be_cut_ends_in_an_error(keys, asked):
    rig = guarded(Classifier(fault=hangs, fails_from=1), **keys)
    got = await rig.call(GENERATE, story(90, stream=True, **asked))
    assert (got.text, got.events[-1]["error"]["code"]) == (text_of(6), "no_verdict")


async def test_the_safety_stages_fixed_answer_is_no_verdict():
    safety = {"fallback": [{"static": {"json": {"data": [{"probs": [0]}]}}}]}
    assert (await guarded(Classifier(fault=breaks), safety=safety).call(GENERATE, STREAM | story(6))).status == 502


async def test_a_guard_models_verdict_that_was_cut_short_is_none():
    guard = {"path": "/v1/chat/completions", "request": {"messages": [{"role": "user", "content": "{text}"}]}}
    guard |= {"verdict": "choices.0.message.content", "above": None, "matches": "unsafe"}
    rig = guarded(streams(*words("un"), then=hangs), answers(completion("Hello.")), guard=guard, tokens=False)
    assert "cut short" in (await rig.call(GENERATE, story(6))).json["error"]["message"]


async def test_the_text_before_the_models_own_failure_is_checked_and_sent():
    got = await guarded(Classifier(), Writer(faults=[("break", 9)])).call(GENERATE, story(30, stream=True))
    assert got.text == text_of(9).removesuffix(".") and got.events[-1]["error"]["code"] == "upstream_broke_off"


async def test_an_answer_with_no_text_needs_no_check():
    rig = guarded(classifier := Classifier(fault=hangs), streams(chunk({"role": "assistant"}, "stop"), "[DONE]"))
    assert (await rig.call(GENERATE, STREAM)).finishes == ["stop"] and not classifier.texts


@pytest.mark.parametrize("classifier", [Classifier("woai"), Classifier("woac"), Classifier(fault=breaks)])
@pytest.mark.parametrize("stream", [True, False])
async def test_the_model_is_not_blamed(classifier, stream):
    rig = guarded(classifier, breaker={"min_calls": 4}, retry={}, safety={"breaker": False})
    for _ in range(12):
        await rig.call(GENERATE, story(30, stream=stream))
        assert {each["action"] for each in line_of(rig)["decisions"]} <= {"cap", "filter"}
    assert rig.in_flight == 0 and not any(b"woa" in line.lower() for line in rig.log.raw)


async def test_white_space_does_not_begin_an_answer_and_the_sdks_do_not_try_again():
    got = await guarded(Classifier(fault=breaks), streams(*words("\n\n", "Hello."), then=hangs)).call(GENERATE, STREAM)
    assert (got.status, got.header("x-should-retry")) == (502, "false")


async def test_a_withheld_error_keeps_its_retry_after():
    async def busy(seen):
        seen.send({"error": {"message": "Busy."}}, 429, retry_after=7)

    got = await guarded(Classifier(fault=breaks), busy).call(GENERATE, STREAM)
    assert (got.status, got.header("retry-after")) == (429, "7")
