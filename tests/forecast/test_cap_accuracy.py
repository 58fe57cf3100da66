"""The token cap when the server, the load or the prompt is not what was last measured."""

import asyncio

import pytest

from gateway.forecast.pace import Pace
from gateway.forecast.pace_meter import PaceMeter
from gateway.forecast.samples import Workload
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, Llm
from tests.support.virtual_time import pause

GUESS = {"ms_per_token": 10, "ttft_ms": 30}
UNCUTTABLE = {"logprobs": True}  # it is capped, and lost if the cap is too high
LIMITED = CHAT | {"max_tokens": 900}  # so that no call goes uncapped to look for the server's default


def generating(server, tokens=GUESS):
    return Rig(one_stage("openai", 600, tokens=tokens, breaker=False), server)


async def repeat(rig, body, count):
    return [await rig.call(GENERATE, body) for _ in range(count)]


async def test_one_stop_at_a_limit_is_not_taken_for_the_servers_default():
    rig = generating(Llm(default_limit=8))
    await repeat(rig, CHAT, 2)
    rig.upstream.handler = Llm()
    assert (await rig.call(GENERATE, CHAT | UNCUTTABLE)).outcome == "partial"


async def test_a_short_answer_does_not_prove_that_the_server_has_no_default():
    rig = generating(server := Llm(default_limit=20))
    for server.length in (1000, 5, 1000):
        got = await rig.call(GENERATE, CHAT)
    assert got.words == 20


@pytest.mark.parametrize("first", [CHAT, CHAT | UNCUTTABLE])
async def test_a_default_that_the_server_has_dropped_is_forgotten_after_one_call(first):
    rig = generating(Llm(default_limit=20))
    await repeat(rig, CHAT, 4)
    rig.upstream.handler = Llm()
    await rig.call(GENERATE, first)
    assert (await rig.call(GENERATE, CHAT | UNCUTTABLE)).outcome == "partial"


async def test_a_cold_start_does_not_lower_the_next_cap():
    rig = generating(server := Llm(length=50))
    for server.ttft in (500, 30):
        got = await rig.call(GENERATE, LIMITED)
    assert got.words == 50


@pytest.mark.parametrize("first", [LIMITED, LIMITED | UNCUTTABLE])
async def test_an_old_measurement_still_caps_an_answer_that_cannot_be_cut(first):
    rig = generating(server := Llm(length=30), tokens=True)
    await rig.call(GENERATE, first)
    await pause(120_000)
    server.length = 1000
    assert (await rig.call(GENERATE, LIMITED | UNCUTTABLE)).outcome == "partial"


async def test_short_whole_answers_do_not_make_the_pace_look_slow():
    rig = generating(server := Llm(ttft=150), tokens=True)
    for server.length in (30, 8, 30):
        got = await rig.call(GENERATE, LIMITED | UNCUTTABLE)
    assert got.words == 30


async def test_a_first_token_guess_that_is_too_long_does_not_make_the_pace_look_fast():
    rig = generating(server := Llm(), tokens=GUESS | {"ttft_ms": 300})
    for server.length in (28, 28, 1000):
        got = await rig.call(GENERATE, LIMITED | UNCUTTABLE)
    assert got.outcome == "partial"


async def test_a_server_that_has_slowed_down_costs_only_one_whole_answer():
    rig = generating(server := Llm())
    await repeat(rig, LIMITED | UNCUTTABLE, 16)
    server.per_token = 18
    assert [got.status for got in await repeat(rig, LIMITED | UNCUTTABLE, 6)] == [504] + [200] * 5


@pytest.mark.parametrize("first", [LIMITED, LIMITED | UNCUTTABLE])
async def test_a_pace_measured_alone_is_discounted_under_load(first):
    rig = generating(Llm(slowdown=0.1))
    await rig.call(GENERATE, first)
    results = await asyncio.gather(*(rig.call(GENERATE, LIMITED | UNCUTTABLE) for _ in range(4)))
    assert results[-1].status == 200


async def test_a_pace_measured_under_load_does_not_shorten_a_lone_answer():
    rig = generating(Llm(slowdown=0.3, length=50))
    await asyncio.gather(*(rig.call(GENERATE, LIMITED) for _ in range(8)))
    assert (await rig.call(GENERATE, LIMITED)).words == 50


@pytest.mark.parametrize(("prompt_bytes", "fewest_words"), [(250, 40), (2500, 10)])
async def test_a_longer_prompt_is_given_more_time_for_its_first_token_only(prompt_bytes, fewest_words):
    rig = generating(Llm(ttft=25, ms_per_prompt_byte=0.1))
    await rig.call(GENERATE, LIMITED)
    got = await rig.call(GENERATE, LIMITED | UNCUTTABLE | {"user": "x" * prompt_bytes})
    assert got.outcome == "partial" and got.words >= fewest_words


async def test_long_prompts_do_not_shorten_the_answer_to_a_short_one():
    rig = generating(Llm(ms_per_prompt_byte=0.1, length=50))
    await repeat(rig, LIMITED | {"user": "x" * 3000}, 3)
    assert (await rig.call(GENERATE, LIMITED)).words == 50


async def test_a_recovered_pace_is_used_before_the_answer_that_shows_it_has_ended():
    rig = generating(server := Llm(per_token=40, length=45))
    await rig.call(GENERATE, LIMITED)
    server.per_token = 10
    running = asyncio.create_task(rig.call(GENERATE, LIMITED | {"min_tokens": 45}))
    await pause(200)
    assert (await rig.call(GENERATE, LIMITED)).words == 45
    await running


def test_tokens_per_event_are_learned_from_long_answers_only():
    pace = Pace()
    for _ in range(10):
        pace.saw_count(tokens=60, pieces=20)
    pace.saw_count(tokens=1, pieces=1)
    meter = PaceMeter(pace, Workload(1, 0), 0, 1, lambda _: None)
    meter.saw(0.1, pieces=10, load=1)
    assert meter.tokens == 30
