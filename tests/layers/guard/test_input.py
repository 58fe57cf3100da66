"""`guard.input`."""

import pytest
from pytest import approx

from gateway.protocols.generation.texts import users_turn
from tests.support.guarded import REFUSAL, Classifier, guarded, line_of, written
from tests.support.rig import GENERATE
from tests.support.upstreams import hangs
from tests.support.writer import Writer, story, text_of

INPUT = {"input": True}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_prompt_that_passes_costs_no_time(stream):
    rigs = [guarded(Classifier(after=80), Writer(ttft=100), guard=guard) for guard in ({}, INPUT)]
    plain, checked = [await rig.call(GENERATE, story(30, stream=stream)) for rig in rigs]
    assert checked.text == text_of(30) and checked.arrivals == approx(plain.arrivals)


@pytest.mark.parametrize("ttft", [1, 1000])
@pytest.mark.parametrize("stream", [True, False])
async def test_an_objection_to_the_prompt_stops_the_model_and_shows_nothing(stream, ttft):
    delays = iter([150])
    rig = guarded(Classifier("Write", after=lambda: next(delays, 1)), Writer(ttft=ttft), guard=INPUT)
    got = await rig.call(GENERATE, story(60, stream=stream))
    assert (got.text, got.finishes, got.note, got.took) == (
        REFUSAL,
        ["content_filter"],
        {"guard": "input"},
        approx(150),
    )
    assert written(rig)[0].aborted_at is not None and line_of(rig)["outcome"] == got.outcome == "filtered"


async def test_with_no_verdict_on_the_prompt_nothing_is_shown():
    got = await guarded(Classifier(fault=hangs), Writer(ttft=1000), guard=INPUT).call(GENERATE, story(6))
    assert (got.status, got.took) == (504, approx(197))


async def test_all_of_a_long_prompt_is_checked():
    content = f"{text_of(300)} BAD {text_of(300).upper()} 6"
    rig = guarded(Classifier("BAD"), guard=INPUT)
    assert (await rig.call(GENERATE, {"messages": [{"role": "user", "content": content}]})).text == REFUSAL


async def test_a_prompt_of_token_ids_is_refused():
    rig = guarded(Classifier(), guard=INPUT)
    assert (await rig.call("/p/s/v1/completions", {"prompt": [1, 2]})).status == 400 and not rig.seen


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("request_", "turn"),
    [
        ({"messages": said(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("user", "d"))}, "c\nd"),
        ({"messages": said(("user", "a"), ("assistant", "b"), ("tool", "c"))}, "c"),
        ({"messages": said(("user", "a"), ("assistant", "Sure, "))}, "a\nSure, "),
        ({"messages": said(("user", [{"type": "text", "text": "a"}, {"image_url": {"url": "data:x"}}]))}, "a"),
        ({"Messages": [{"Content": "a", "images": ["AAAA"]}]}, "a"),
        ({"input": "a", "instructions": "s"}, "a"),
        (
            {"input": [{"type": "function_call", "arguments": "b"}, {"type": "function_call_output", "output": "c"}]},
            "c",
        ),
        ({"prompt": ["a", "b"]}, "a\nb"),
        ({"text_input": "a"}, "a"),
        ({"prompt": [[1, 2]]}, None),
        ({"prompt_embeds": "AAAA"}, None),
    ],
)
def test_the_prompt_is_what_follows_the_models_last_turn(request_, turn):
    assert users_turn(request_) == turn


async def test_a_prompt_that_takes_too_many_checks_says_so():
    rig = guarded(Classifier(after=150), budget_ms=1000, guard=INPUT)
    got = await rig.call(GENERATE, {"messages": [{"role": "user", "content": " ".join(map(str, range(1, 9000)))}]})
    assert got.status == 504 and "raise guard.max_bytes" in got.json["error"]["message"]


async def test_a_large_photo_is_refused_only_if_the_prompt_is_to_be_checked():
    asked = {"messages": [{"role": "user", "content": [{"image_url": {"url": "A" * 2_000_000}}, {"text": "6"}]}]}
    guards = INPUT, {"request": {"input": "{prompt} {text}"}}
    assert [(await guarded(Classifier(), guard=each).call(GENERATE, asked)).status for each in guards] == [400, 200]
