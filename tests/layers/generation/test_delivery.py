"""The share of the tokens that had time which are delivered, over minutes of seeded traffic. -s prints it."""

from random import Random

import pytest

from gateway.lab.traffic import bursty_arrivals, open_loop
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm

BUDGET_MS = 1000


@pytest.mark.parametrize("phase_s", [10, 70])  # shorter and longer than an estimate is remembered
@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_nearly_all_are_delivered_while_the_pace_triples_and_recovers(body, phase_s):
    model = Llm(ttft=100)
    rig = Rig(one_stage("openai", BUDGET_MS, tokens={"ms_per_token": 20, "ttft_ms": 100}), model)
    for model.per_token in (20, 60, 20):
        offsets = bursty_arrivals(3 if phase_s < 60 else 1, phase_s, 1, Random(1))
        results = await open_loop(offsets, lambda *_: rig.call(GENERATE, body))
        had_time = 1 + (BUDGET_MS - model.ttft - 0.01) // model.per_token
        assert all(got.took <= BUDGET_MS and got.finishes == ["length"] for got in results)
        share = sum(got.words for got in results) / (len(results) * had_time)
        print(f"\n{phase_s} s at {model.per_token} ms a token: {share:.1%}")
        assert share >= 0.95


@pytest.mark.parametrize("seed", [1, 2])
async def test_capping_costs_almost_nothing_under_bursts_and_mixed_prompts(seed):
    async def delivered(tokens):
        rng = Random(seed)
        model = Llm(ttft=40, per_token=15, slowdown=0.15, ms_per_prompt_byte=0.02)
        rig = Rig(one_stage("openai", BUDGET_MS, tokens=tokens), model)
        offsets = bursty_arrivals(4, 60, 0.3, rng)
        bodies = [STREAM | {"padding": "x" * rng.choice([10, 1000, 8000])} for _ in offsets]
        results = await open_loop(offsets, lambda number, _: rig.call(GENERATE, bodies[number]))
        return sum(got.words for got in results)

    # With `tokens: false` every answer runs to its deadline, which is all that had time.
    share = await delivered(True) / await delivered(False)
    print(f"\nbursts and mixed prompts: {share:.1%}")
    assert share >= 0.97


async def test_pace_is_kept_by_replica_and_model():
    async def uneven(seen):
        await Llm(per_token=(10 if "//a" in seen.url else 40) * (2 if seen.json["model"] == "big" else 1))(seen)

    plan = one_stage("openai", 830, upstream={"urls": ["http://a", "http://b"]})
    rig, caps = Rig(plan, uneven), {}
    for replica, replica_state in rig.stacks.upstreams.replica_sets["u"].members.states.items():
        for each in rig.stacks.upstreams.replica_sets["u"].members.states.values():
            each.is_ejected = each is not replica_state
        for model in ("small", "big") * 4:
            await rig.call(GENERATE, CHAT | {"model": model})
            caps[replica.url[-1], model] = rig.seen[-1].json.get("max_tokens")
    assert caps == {("a", "small"): 83, ("b", "small"): 22, ("a", "big"): 42, ("b", "big"): 12}


async def test_a_longer_prompt_gets_a_lower_cap():
    rig = Rig(one_stage("openai", 1000), Llm(ms_per_prompt_byte=0.05))
    for size in (10, 10_000) * 4:
        await rig.call(GENERATE, CHAT | {"padding": "x" * size})
    short, long = (seen.json["max_tokens"] for seen in rig.seen[6:])
    assert short - long == pytest.approx(51, abs=2)
