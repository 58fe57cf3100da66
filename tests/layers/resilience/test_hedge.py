from random import Random

import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import TWO, by_host, p99, poisson, taking
from tests.support.upstreams import CHAT, STREAM, Llm, answers, hangs


def hedged(handler, kind="http", upstream=TWO, **hedge):
    safe = {"idempotent": True} if kind == "http" else {}
    return Rig(one_stage(kind, 1000, upstream=upstream, hedge=hedge, **safe), handler)


def straggling(seed, share=0.02):
    rng = Random(seed)
    return taking(lambda: rng.gauss(40, 5) + 300 * (rng.random() < share))


@pytest.mark.parametrize(("rate", "upstream"), [(1, TWO), (100, TWO), (1000, TWO), (100, None)])
async def test_the_p99_falls_more_than_threefold_for_little_extra_load(rate, upstream):
    plain, rig = (
        Rig(one_stage("http", 1000, upstream=upstream), straggling(1)),
        hedged(straggling(1), upstream=upstream),
    )
    before, after = [
        await poisson(rate, 3000 / rate, lambda _, each=each: each.call("/p/s/x")) for each in (plain, rig)
    ]
    extra = len(rig.seen) / len(after) - 1
    print(f"\n{rate} a second: p99 {p99(before):.0f} ms, hedged {p99(after):.0f} ms, for {extra:.1%} extra load")
    assert p99(before) / p99(after) >= 3.4 and extra <= 0.06
    assert rig.metric("hedges_total") == len(rig.seen) - len(after) and rig.in_flight == 0


@pytest.mark.parametrize("hedge", [{}, {"after_ms": 50}])
async def test_it_stands_down_while_every_replica_is_slow_and_comes_back(hedge):
    rng, rig = Random(2), hedged(straggling(1), **hedge)
    await poisson(50, 10, lambda _: rig.call("/p/s/x"))
    rig.upstream.handler = taking(lambda: rng.gauss(340, 30))
    await poisson(50, 40, lambda _: rig.call("/p/s/x"))
    sent_before = len(rig.seen)
    calls = await poisson(50, 30, lambda _: rig.call("/p/s/x"))
    extra = (len(rig.seen) - sent_before) / len(calls) - 1
    print(f"\nevery replica slow: {extra:.1%} extra load")
    assert extra <= 0.02 and rig.metric("hedging_stood_down") == 1
    rig.upstream.handler = straggling(3)
    await poisson(50, 45, lambda _: rig.call("/p/s/x"))
    assert p99(await poisson(50, 20, lambda _: rig.call("/p/s/x"))) < 110


async def test_the_copy_goes_to_another_replica_and_the_loser_is_cancelled():
    rig = hedged(by_host(a=hangs, b=answers(after=10)), after_ms=50)
    got = await rig.call("/p/s/x")
    assert (got.outcome, got.took, got.header("x-budget-decisions")) == ("ok", approx(60), "hedge, hedge_won")
    attempts = [(each["replica"], each["role"], each["start_ms"]) for each in rig.last_line["attempts"]]
    assert attempts == [("http://a", "first", 0), ("http://b", "hedge", 50)] and rig.seen[0].aborted_at
    assert "upstream;dur=60.0" in got.header("server-timing") and rig.metric("hedges_won_total") == 1


@pytest.mark.parametrize("status", [500, 404, 429])
async def test_a_quick_failure_does_not_win(status):
    got = await hedged(by_host(a=answers(after=200), b=answers(status=status)), after_ms=50).call("/p/s/x")
    assert (got.status, got.took) == (200, approx(200))


@pytest.mark.parametrize("status", [500, 429])
async def test_the_copy_still_counts_when_the_first_try_fails(status):
    rig = hedged(by_host(a=answers(after=60, status=status), b=answers(after=100)), after_ms=50)
    assert (await rig.call("/p/s/x")).status == 200


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_generation_races_to_the_first_token_and_no_further(body):
    rig = hedged(by_host(a=Llm(ttft=500, length=5), b=Llm(length=50)), "openai", after_ms=100)
    got = await rig.call(GENERATE, body)
    assert (got.words, rig.last_line["tokens"], rig.last_line["first_token_ms"]) == (50, 50, 130)
    assert rig.seen[0].aborted_at - rig.seen[0].at == approx(0.13)


async def test_a_long_answer_that_began_in_time_is_not_hedged():
    rig = hedged(Llm(length=80), "openai", after_ms=100)
    assert ((await rig.call(GENERATE, CHAT)).words, len(rig.seen)) == (80, 1)


async def test_the_budget_caps_the_extra_load_even_while_hedges_win():
    rng = Random(1)
    rig = hedged(taking(lambda: 400 if rng.random() < 0.5 else 10), after_ms=20, max_extra=0.05)
    calls = await poisson(100, 10, lambda _: rig.call("/p/s/x"))
    assert len(rig.seen) <= 1.05 * len(calls) + 5 and rig.metric("decisions_total", action="no_hedge") > 0


async def test_hurried_callers_do_not_use_up_the_others_hedges():
    rig = hedged(straggling(1))
    results = await poisson(100, 30, lambda number: rig.call("/p/s/x", left=85 if number % 2 else None))
    assert p99(results[200::2]) < 110
