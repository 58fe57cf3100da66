"""`budget_ms: auto`: the pipeline's budget is the only number that a plan needs."""

import asyncio
from random import Random

import pytest
from pytest import approx

from gateway.server.admin.status import describe
from gateway.server.reload import PlanState
from tests.layers.deadline.test_borrow import ASK, CHAT, EMBED, allowances, outcomes, run, servers, three_stages
from tests.support.rig import Rig
from tests.support.traffic import by_host, poisson, taking
from tests.support.upstreams import Llm, answers, hangs
from tests.support.virtual_time import pause

ENDLESS = 10_000


def auto(total_ms=1200, search="auto", answer="auto", check="auto"):
    return three_stages(total_ms, search, answer, check)


def budget_ms(rig, stage):
    return 1000 * rig.metric("stage_budget_seconds", stage=stage)


async def runs(rig, count, prefix="r"):
    return [await run(rig, f"{prefix}{number}") for number in range(count)]


async def test_endless_answers_leave_the_check_its_time_and_use_nearly_all_the_rest():
    rig = Rig(auto(), servers(50, 24, 150))
    for wave in range(6):
        short = await asyncio.gather(*(run(rig, f"{wave}-{number}") for number in range(8)))
        assert all(outcomes(replies) == ["ok"] * 3 for replies in short)
    rig.upstream.handler = servers(50, ENDLESS, 150)
    for replies in await asyncio.gather(*(run(rig, f"long-{number}") for number in range(8))):
        assert outcomes(replies) == ["ok", "partial", "ok"] and 1050 <= sum(each.took for each in replies) <= 1200
    assert [budget_ms(rig, name) for name in ("search", "answer", "check")] == approx([80, 890, 230], abs=1)


@pytest.mark.parametrize("name", ["a", None])
async def test_it_works_from_the_first_call_linked_or_not(name):
    rig = Rig(auto(), servers(50, ENDLESS, 150))
    replies = await run(rig, name)
    assert outcomes(replies) == ["ok", "partial", "ok"] and 900 <= sum(each.took for each in replies) <= 1200


async def test_with_no_generation_unlinked_calls_share_the_whole_budget():
    rig = Rig(
        auto(answer={"kind": "http"}), by_host(search=answers(after=20), answer=answers(after=200), check=answers())
    )
    for _ in range(40):
        await run(rig, None)
    assert sum(allowances(rig)) == approx(1200, abs=1) and allowances(rig)[1] > 900


async def test_what_was_learned_survives_a_reload_unless_the_upstream_changes():
    rig = Rig(auto(), servers(50, 24, 60))
    await runs(rig, 30)
    rig.follow(plan := auto(2000))
    assert [budget_ms(rig, name) for name in ("answer", "check")] == approx([1825, 95], abs=1)
    plan["pipelines"]["p"]["stages"][2]["upstream"] = "search"
    rig.follow(plan)
    assert budget_ms(rig, "check") == approx(333, abs=1)


async def test_the_status_shows_the_budget_in_force():
    rig = Rig(auto(), servers(50, 24, 60))
    await runs(rig, 30)
    _, answer, check = describe(rig.stacks, PlanState())["pipelines"]["p"]["stages"]
    assert check.items() >= {"budget_ms": 95, "max_ms": 1200, "auto": True, "fills_allowance": False}.items()
    assert answer.items() >= {"budget_ms": 1025, "max_ms": 1105, "fills_allowance": True}.items()


async def test_a_call_that_ends_after_a_reload_does_not_bring_the_old_plan_back():
    rig = Rig(auto(), servers(search=100))
    call = asyncio.create_task(rig.call("/p/search/x", run="a"))
    await pause(10)
    rig.follow(auto(search=500))
    await call
    assert budget_ms(rig, "search") == 500


async def test_timeouts_are_lower_bounds_that_raise_the_reserve():
    rig = Rig(auto(), servers(10, ENDLESS, 30))
    await runs(rig, 60)
    rig.upstream.handler = servers(10, ENDLESS, 200)
    checks = [replies[2].outcome for replies in await runs(rig, 30, "slower")]
    assert checks[0] == "timeout" and checks[-15:] == ["ok"] * 15


async def test_quick_errors_do_not_lower_the_reserve():
    rig = Rig(auto(check={"breaker": False}), servers(10, 5, 100))
    await runs(rig, 30)
    rig.upstream.handler = by_host(search=answers(), answer=Llm(length=5), check=answers(status=400))
    await runs(rig, 250, "refused")
    assert budget_ms(rig, "check") == approx(155)


@pytest.mark.parametrize(("check_ms", "most_ms"), [(3_600_000, 400), (900, 800)])
async def test_a_degraded_stage_is_not_handed_the_whole_budget_and_gives_it_back(check_ms, most_ms):
    rig = Rig(auto(check={"breaker": False}), servers(10, 5, check_ms))
    await runs(rig, 100)
    assert budget_ms(rig, "check") <= most_ms and budget_ms(rig, "answer") >= 400
    rig.upstream.handler = servers(10, 5, 40)
    await pause(301_000)
    await runs(rig, 25, "well")
    assert budget_ms(rig, "check") == approx(65)


async def test_an_early_stage_with_a_fallback_does_not_starve_generation():
    handler = by_host(search=hangs, answer=Llm(), check=answers(after=20))
    rig = Rig(auto(3000, search={"fallback": "skip", "breaker": False}), handler)
    await runs(rig, 50)
    assert allowances(rig)[0] < 1500 < allowances(rig)[1]


@pytest.mark.parametrize("linked", [True, False])
async def test_a_tight_reserve_does_not_make_a_long_tail_slow(linked):
    rng = Random(1)
    rig = Rig(auto(3000, search={"fallback": "skip"}), taking(lambda: 300 if rng.random() < 0.02 else 20))
    await poisson(100, 60, lambda number: rig.call("/p/search/x", run=f"r{number}" if linked else None))
    assert rig.metric("breaker_trips_total") == 0 and rig.metric("calls_total", outcome="ok") > 5800


@pytest.mark.parametrize("linked", [True, False])
async def test_the_breaker_of_a_stage_that_hangs_still_opens(linked):
    rig = Rig(auto(3000, search={"fallback": "skip"}), answers(after=20))
    for phase, handler in enumerate((answers(after=20), hangs)):
        rig.upstream.handler = handler
        await poisson(20, 15, lambda n, phase=phase: rig.call("/p/search/x", run=f"{phase}-{n}" if linked else None))
    assert rig.metric("breaker_open") == 1


async def test_stated_budgets_and_limits_hold_beside_learned_ones():
    rig = Rig(auto(2000, search=300, answer={"max_ms": 1000}, check={"min_ms": 250}), servers(10, ENDLESS, 20))
    await runs(rig, 30)
    assert [budget_ms(rig, name) for name in ("search", "answer", "check")] == [300, 1000, 250]
    assert allowances(rig)[:2] == [300, 1000]


@pytest.mark.parametrize("has_a_stage", [True, False])
async def test_the_applications_own_time_is_left_too(has_a_stage):
    plan = auto()
    plan["pipelines"]["p"]["stages"][2:2] = [{"name": "own"}] * has_a_stage
    rig = Rig(plan, servers(10, ENDLESS, 20))
    for number in range(40):
        await rig.call("/p/search/x", run=f"r{number}")
        await rig.call(f"/p/answer{CHAT}", ASK, run=f"r{number}")
        await pause(100)
        assert (await rig.call("/p/check/x", run=f"r{number}")).outcome == "ok"
    assert [budget_ms(rig, name) for name in ("own", "check")] == approx([155, 35] if has_a_stage else [0, 185])


@pytest.mark.parametrize(("route", "check"), [(EMBED, answers(after=40)), (CHAT, Llm(length=2))])
async def test_the_longest_generation_takes_the_rest_and_not_another_call_to_a_model(route, check):
    rig = Rig(auto(check={"kind": "openai"}), by_host(answer=Llm(), check=check))
    for number in range(30):
        await rig.call(f"/p/answer{CHAT}", ASK, run=f"r{number}")
        assert (await rig.call(f"/p/check{route}", ASK, run=f"r{number}")).outcome == "ok"
    assert budget_ms(rig, "check") == approx(65, abs=1) and rig.log.of("call")[-2]["allowance_ms"] > 1100


async def test_until_first_token_that_wait_takes_the_rest():
    rig = Rig(auto(answer={"until": "first_token"}), servers(10, 300, 20))
    for number in range(25):
        await rig.call(f"/p/answer{CHAT}", ASK | {"stream": True}, run=f"r{number}")
        assert (await rig.call("/p/check/x", run=f"r{number}")).outcome == "ok"
    assert [budget_ms(rig, name) for name in ("answer", "check")] == approx([965, 35], abs=1)


@pytest.mark.parametrize(("usual_ms", "long_ms", "every"), [(30, 150, 50), (1100, 1100, 1)], ids=["rare", "large"])
async def test_a_check_that_loses_runs_after_long_answers_soon_gets_its_time(usual_ms, long_ms, every):
    rig, lost = Rig(auto(3000), None), 0
    for number in range(1, 8 * every + 1):
        rig.upstream.handler = servers(20, 30, usual_ms) if number % every else servers(20, ENDLESS, long_ms)
        lost += (await run(rig, f"r{number}"))[2].status != 200
    assert lost == 2


async def test_a_cold_first_call_does_not_set_the_reserve():
    rig = Rig(auto(3000), servers(20, 20, 1200))
    await run(rig, "cold")
    rig.upstream.handler = servers(20, 170, 20)
    assert all(outcomes(replies) == ["ok"] * 3 for replies in (await runs(rig, 10))[1:])


@pytest.mark.parametrize("guard_tokens", [None, 2, 40], ids=["never called", "quick", "slow"])
async def test_a_guard_model_does_not_take_the_rest_from_the_answer(guard_tokens):
    rig = Rig(auto(3000, check={"kind": "openai"}), by_host(answer=Llm(length=30), check=Llm(length=guard_tokens)))
    for number in range(30):
        assert budget_ms(rig, "answer") >= 1800
        for stage in ["answer", "check"][: 2 if guard_tokens else 1]:
            await rig.call(f"/p/{stage}{CHAT}", ASK, run=f"r{number}")


async def test_a_stage_with_a_fallback_may_have_what_generation_does_not_need_but_not_all():
    rig = Rig(auto(3000, search={"fallback": "skip"}), servers(20, 20, 20))
    await runs(rig, 25)
    rig.upstream.handler = servers(1200, 20, 20)
    assert outcomes(await run(rig, "slow")) == ["ok"] * 3 and allowances(rig)[0] == 1500


async def test_an_enforced_stage_leaves_observed_ones_their_time():
    rig = Rig(three_stages(3000, {}, {"mode": "enforce"}, {}, mode="observe"), servers(20, ENDLESS, 100))
    assert all(sum(each.took for each in replies) <= 3000 for replies in await runs(rig, 25))


async def test_the_stragglers_of_an_optional_stage_cost_generation_nothing():
    rig = Rig(auto(3000, check={"optional": True}), None)
    for number in range(60):
        rig.upstream.handler = servers(20, 20, 50 if number % 15 else 900)
        await run(rig, f"r{number}")
    assert budget_ms(rig, "check") == approx(80, abs=1)
