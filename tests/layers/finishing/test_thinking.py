"""With `finish`, a model's thinking is limited so that its answer has time."""

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import TOOLS
from tests.support.virtual_time import pause
from tests.support.writer import Writer, story, text_of


async def ask(server, count, budget_ms=1500, **more):
    rig = Rig(one_stage("openai", budget_ms, finish={}, breaker=False), server)
    return rig, [await rig.call(GENERATE, story(30, stream=n % 2 == 1, **more)) for n in range(count)]


async def test_a_thinking_budget_leaves_time_for_the_answer_and_uses_the_rest():
    rig, results = await ask(Writer(thinks=450), 6)
    assert {got.text for got in results[1:]} == {text_of(30)}
    assert all(
        got.note == {"thinking_budget": seen.json["thinking_token_budget"]}
        for got, seen in zip(results[1:], rig.seen[1:], strict=True)
    )
    assert 1300 < results[-1].took < 1500 and rig.metric("decisions_total", action="limit_thinking") == 5


@pytest.mark.parametrize(
    ("server", "lost", "mark"),
    [
        (Writer(thinks=450, refuses=["thinking_token_budget"]), 1, "none"),
        (Writer(thinks=450, obeys=["reasoning_effort"]), 2, "none"),
        (Writer(thinks=450, refuses=["thinking_token_budget", '"none"']), 1, "low"),
    ],
    ids=["a budget is refused", "a budget is ignored", "it must think"],
)
async def test_it_learns_which_way_the_server_obeys(server, lost, mark):
    rig, results = await ask(server, 6)
    assert [(got.text, got.note) for got in results[lost:]] == [(text_of(30), {"thinking": mark})] * (6 - lost)
    assert len(rig.last_line["attempts"]) == 1


async def test_a_server_that_obeys_nothing_gets_the_request_as_it_came():
    rig, _ = await ask(Writer(thinks=450, refuses=["thinking"]), 3)
    assert b"thinking" not in rig.seen[-1].body and len(rig.last_line["attempts"]) == 1


async def test_a_request_that_is_refused_anyway_teaches_nothing():
    rig, _ = await ask(Writer(thinks=450, refuses=["bad"]), 2)
    assert (await rig.call(GENERATE, story(30, user="bad"))).status == 400
    assert "thinking_budget" in (await rig.call(GENERATE, story(30))).note


@pytest.mark.parametrize("thinks", [0, 30])
async def test_thinking_that_fits_is_left_alone(thinks):
    rig, results = await ask(Writer(thinks=thinks), 6)
    assert not any(got.note for got in results) and not any(b"think" in seen.body for seen in rig.seen)


async def test_a_late_run_thinks_less_than_the_others():
    rig, _ = await ask(Writer(thinks=60), 6)
    late, on_time = [await rig.call(GENERATE, story(30), left=left) for left in (700, None)]
    assert late.text == text_of(30) and late.note["thinking_budget"] < 30 and not on_time.note


@pytest.mark.parametrize("own", [0, 40])
async def test_a_callers_own_budget_is_never_raised(own):
    rig, _ = await ask(Writer(thinks=450), 3)
    got = await rig.call(GENERATE, story(30, thinking_token_budget=own))
    assert rig.seen[-1].json["thinking_token_budget"] == own and got.text == text_of(30)


async def test_the_callers_other_template_settings_stay():
    rig, _ = await ask(Writer(thinks=450, refuses=["thinking_token_budget"]), 2, chat_template_kwargs={"date": "today"})
    assert rig.seen[-1].json["chat_template_kwargs"] == {"date": "today", "enable_thinking": False, "thinking": False}


@pytest.mark.parametrize("more", [{"tools": TOOLS}, {"response_format": {"type": "json_object"}}])
async def test_a_request_with_tools_or_a_format_is_not_touched(more):
    rig, _ = await ask(Writer(thinks=450), 4, **more)
    assert not any(b"think" in seen.body for seen in rig.seen)


async def test_thinking_that_was_turned_off_is_tried_again():
    rig, _ = await ask(server := Writer(thinks=450, refuses=["thinking_token_budget"]), 3)
    server.thinks = 10
    for _ in range(8):
        await pause(50_000)
        got = await rig.call(GENERATE, story(30))
    assert got.json["choices"][0]["message"]["reasoning"] == " hm" * 10 and not got.note
