"""`finish.brief` asks for a short answer only when the usual one would not fit."""

import pytest
from pydantic import ValidationError

from gateway.plan.schema.plan import Plan
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import TOOLS
from tests.support.writer import Writer, story

BRIEF = {"brief": "Use at most {words} words."}


async def warmed(finish=BRIEF, **stage):
    rig = Rig(one_stage("openai", 2000, finish=finish, **stage), Writer())
    for n in range(6):
        await rig.call(GENERATE, story(96, seed=n))
    assert not any(b"at most" in seen.body for seen in rig.seen)
    return rig


@pytest.mark.parametrize("stream", [False, True])
async def test_a_late_run_gets_a_whole_brief_answer_that_says_so(stream):
    rig = await warmed()
    got = await rig.call(GENERATE, story(96, stream=stream), left=600)
    assert (got.finishes, got.words, got.note) == (["stop"], 31, {"brief": 31})
    assert rig.metric("decisions_total", action="brief") == 1


@pytest.mark.parametrize(
    ("content", "sent"),
    [
        ("Write 96.", "Write 96.\n\nUse at most 31 words."),
        ([part := {"type": "text", "text": "Write 96."}], [part, {"type": "text", "text": "Use at most 31 words."}]),
    ],
)
async def test_it_goes_after_all_that_a_prefix_cache_has(content, sent):
    rig, earlier = await warmed(), [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    await rig.call(GENERATE, {"model": "m", "messages": [*earlier, {"role": "user", "content": content}]}, left=600)
    assert rig.seen[-1].json["messages"] == [*earlier, {"role": "user", "content": sent}]


@pytest.mark.parametrize(
    ("finish", "more"),
    [({}, {}), (BRIEF, {"tools": TOOLS}), (BRIEF, {"max_tokens": 20}), (BRIEF, {"response_format": {"type": "json"}})],
    ids=["off by default", "tools", "its own limit fits", "JSON"],
)
async def test_other_prompts_are_left_alone(finish, more):
    rig = await warmed(finish)
    await rig.call(GENERATE, story(96, **more), left=600)
    assert b"at most" not in rig.seen[-1].body


async def test_brief_answers_are_neither_stored_nor_taken_for_the_usual():
    rig = await warmed(cache={"ttl_s": 60})
    notes = [(await rig.call(GENERATE, story(96), left=600)).note for _ in range(20)]
    assert notes == [{"brief": 31}] * 20 and (await rig.call(GENERATE, story(96))).words == 96


@pytest.mark.parametrize("brief", ["Use {word} words.", "Use {} words.", "Use {{ words }} words."])
def test_a_placeholder_that_would_not_be_filled_is_a_mistake(brief):
    with pytest.raises(ValidationError, match=r"Write \{words\}"):
        Plan.model_validate(one_stage("openai", 100, finish={"brief": brief}))
