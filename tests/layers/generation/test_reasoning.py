"""Reasoning is not an answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gateway.protocols.generation.reasoning import ReasoningFilter
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import by_host, hosts, with_spare
from tests.support.upstreams import CHAT, ENDING, STREAM, Llm, chunk, hangs, streams, words

SORRY = [{"static": {"text": "Sorry."}}]
HMM = chunk({"reasoning": "Hmm "})
THOUGHTS = [
    "\n<think>a > b</think>\n",
    "[THINK]a[0][/THINK]",
    "<|channel>thought\na<channel|>",
    "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>",
    "<seed:think>a</think> b</seed:think>",
    "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>",
]
both_ways = pytest.mark.parametrize("body", [CHAT, STREAM], ids=["unstreamed", "streamed"])


@given(st.sampled_from(THOUGHTS), st.data())
def test_the_answer_begins_after_the_thought_however_that_is_split(thought, data):
    cuts, text = sorted(data.draw(st.sets(st.integers(0, len(thought))))), ReasoningFilter(starts_inside=False)
    for start, end in zip([0, *cuts], [*cuts, len(thought)], strict=True):
        text.feed(thought[start:end])
        assert not text.has_answer
    text.feed("4")
    assert text.has_answer and not text.closed_without_opening


@pytest.mark.parametrize(
    "answer", ["<b>4</b>", "[1] Four", "Four<|end|>", "Close it with `</think>`", "So:\n<think>\na\n</think>\n"]
)
def test_an_answer_that_only_resembles_a_marker_is_an_answer(answer):
    text = ReasoningFilter(starts_inside=False)
    for character in answer:
        text.feed(character)
    assert text.has_answer and not text.closed_without_opening


@both_ways
@pytest.mark.parametrize(
    "events",
    [
        [HMM],
        [HMM | {"choices": [{"delta": {"reasoning": "a", "details": [1]}}]}] * 2,
        words("So<|end|><|channel|>final<|message|>"),
        words("[THINK]", "Let me"),
        words("Let me see</think>"),
    ],
)
async def test_a_thought_at_the_deadline_gets_the_fallback(body, events):
    rig = Rig(one_stage("openai", 600, fallback=SORRY), streams(*events, then=hangs))
    assert (await rig.call(GENERATE, body)).text == "Sorry."


@pytest.mark.parametrize("stage", [{}, {"until": "first_token", "fallback": SORRY, "idle_ms": 500}])
async def test_where_no_fallback_could_use_the_time_reasoning_flows_as_it_comes(stage):
    got = await Rig(one_stage("openai", 600, **stage), streams(HMM, then=hangs)).call(GENERATE, STREAM)
    assert got.arrivals[0] == approx(10) and got.events[0] == HMM and "error" in got.events[-1]


async def test_held_reasoning_is_delivered_with_the_answers_first_token():
    events = [HMM, HMM, *words("4"), *ENDING]
    got = await Rig(one_stage("openai", 600, fallback=SORRY), streams(*events)).call(GENERATE, STREAM)
    assert got.events == events and got.arrivals[0] == approx(30)


@both_ways
async def test_an_opening_tag_in_the_template_is_learned_for_like_requests_and_unlearned(body):
    async def text_after(*events, then=None, **more):
        rig.upstream.handler = streams(*events, then=then)
        return (await rig.call(GENERATE, body | more)).text

    rig, unthinking = Rig(one_stage("openai", 600, fallback=SORRY), None), {"chat_template_kwargs": {"thinking": False}}
    for _ in range(2):
        assert await text_after(*words("So ", "</thi", "nk>4"), *ENDING) == "So </think>4"
    assert await text_after(*words("So "), then=hangs) == "Sorry."
    assert await text_after(*words("So ", "</think>4"), then=hangs) == "So </think>4"
    assert await text_after(*words("Four "), then=hangs, **unthinking) == "Four "
    for _ in range(2):
        assert await text_after(*words("So "), then=hangs) == "Sorry."
        assert await text_after(*words("Four."), *ENDING) == "Four."
    assert await text_after(*words("Four "), then=hangs) == "Four "


def thinking_for(ms):
    return streams(*[HMM] * (ms // 10), *words("4"), *ENDING)


@both_ways
@pytest.mark.parametrize("stage", [{}, {"hedge": {}, "retry": {}, "cache": {}}])
async def test_another_upstream_starts_beside_a_model_that_only_thinks(body, stage):
    plan = with_spare(one_stage("openai", 1000, fallback=[{"upstream": "spare"}], **stage))
    rig = Rig(plan, by_host(u=thinking_for(5000), spare=Llm(length=5)))
    got = await rig.call(GENERATE, body | {"temperature": 0})
    assert (got.outcome, got.words, got.took) == ("fallback", 5, approx(570, abs=10)) and b"Hmm" not in got.body
    assert hosts(rig.seen) == {"u": 1, "spare": 1} and rig.in_flight == 0


async def test_once_that_upstream_is_known_to_be_quick_the_model_may_think_for_longer_and_is_not_called_slow():
    plan = with_spare(one_stage("openai", 1000, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, by_host(u=thinking_for(700), spare=Llm(length=5)))
    assert [(await rig.call(GENERATE, CHAT)).outcome for _ in range(12)] == ["fallback"] * 10 + ["ok"] * 2
    rig.upstream.handler = by_host(u=thinking_for(5000), spare=Llm(length=5))
    assert {(await rig.call(GENERATE, CHAT)).words for _ in range(60)} == {5} and rig.metric("breaker_open") == 0


async def test_a_fallback_that_has_been_brief_still_gets_a_fifth_of_the_time():
    plan = with_spare(one_stage("openai", 1000, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, by_host(u=thinking_for(5000), spare=(spare := Llm(length=2))))
    for spare.length in [2] * 10 + [15]:
        got = await rig.call(GENERATE, CHAT)
    assert (got.words, got.finishes) == (15, ["stop"])
