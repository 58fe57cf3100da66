"""Plans tuned on one log, under fresh traffic through the real stack. Run with -s for the figures."""

import asyncio
import copy
from random import Random
from statistics import median

import pytest

from gateway.analysis.tuning.proposal import propose
from gateway.plan.schema.plan import Plan
from tests.support import logs
from tests.support.rig import Rig
from tests.support.traffic import poisson
from tests.support.upstreams import CHAT, Llm, answers
from tests.support.virtual_time import pause


def straggling(median_ms, sigma, share=0, late_ms=0):
    return lambda rng: median_ms * rng.lognormvariate(0, sigma) + late_ms * rng.random() * (rng.random() < share)


def plan_of(budget_ms, **stages):
    upstreams = {"u": {"kind": "http", "urls": "u"}, "llm": {"kind": "openai", "urls": "llm"}}
    listed = [{"name": name, "upstream": "u", **keys} for name, keys in stages.items()]
    return {"upstreams": upstreams, "pipelines": {"p": {"budget_ms": budget_ms, "stages": listed}}}


def chat(rng):
    """Answers of very different lengths, between classifiers with stragglers."""
    calls = {"intent": straggling(25, 0.3, 0.03, 400), "retrieval": straggling(50, 0.3, 0.04, 600)}
    calls |= {
        "generation": lambda rng: 150 + 200 * round(rng.lognormvariate(1.6, 0.45)),
        "safety": straggling(40, 0.3),
    }
    return [(3, {stage: draw(rng)}) for stage, draw in calls.items()]


def scoring(rng):
    """100 ms in all: two lookups side by side, one with a heavy tail, and then a steady model."""
    lookups = {"features": straggling(9, 0.9)(rng), "graph": straggling(20, 0.35)(rng)}
    return [(0, lookups), (2, {"model": straggling(30, 0.12)(rng)}), (1, {"rules": straggling(4, 0.5)(rng)})]


def agent(rng):
    """One to three tool calls, with much of the time spent in the application."""
    tools = [(rng.uniform(20, 200), {"tool": straggling(150, 0.7)(rng)}) for _ in range(rng.randint(1, 3))]
    return [(0, {"plan": straggling(300, 0.3)(rng)}), *tools, (100, {"answer": straggling(600, 0.35)(rng)})]


WORKLOADS = {
    chat: plan_of(3000, intent={}, retrieval={}, generation={"upstream": "llm"}, safety={}),
    scoring: plan_of(100, features={}, graph={"after": []}, model={"after": ["features", "graph"]}, rules={}),
    agent: plan_of(2200, plan={}, tool={}, answer={}),
}


async def upstream(seen):
    need_ms = float(seen.header("x-need-ms"))
    await (Llm(150, 200, round((need_ms - 150) / 200) + 1) if "llm" in seen.url else answers(after=need_ms))(seen)


async def driven(plan, workload, count, seed):
    """Its log, and the shares of its runs that were degraded, and that were although they would have fitted."""
    rig, total_ms = Rig(plan, upstream), plan["pipelines"]["p"]["budget_ms"]

    async def run(number):
        waves, is_whole = workload(Random(f"{seed}/{number}")), True
        for think_ms, needs in waves:
            await pause(think_ms)
            results = await asyncio.gather(
                *(
                    rig.call(
                        f"/p/{stage}/v1/chat/completions",
                        CHAT | {"stream": True},
                        run=number,
                        headers={"x-need-ms": need},
                    )
                    for stage, need in needs.items()
                )
            )
            is_whole &= all(got.outcome == "ok" and (b"length" not in got.body) for got in results)
            if any(got.status != 200 for got in results):
                break
        fits = sum(think_ms + max(needs.values()) for think_ms, needs in waves) - waves[0][0] <= total_ms
        return not is_whole, fits and not is_whole

    degraded, avoidable = zip(*await poisson(20, count / 20, run, seed), strict=True)
    return rig.log.of("call"), sum(degraded) / count, sum(avoidable) / count


def with_times(plan, times_ms, **pipeline):
    plan = copy.deepcopy(plan)
    plan["pipelines"]["p"] |= pipeline
    for (name, key), time_ms in times_ms.items():
        stage = next(stage for stage in plan["pipelines"]["p"]["stages"] if stage["name"] == name)
        block, _, inner = key.rpartition(".")
        (stage.setdefault(block, {}) if block else stage)[inner] = time_ms
    return plan


def by_medians(plan, log):
    """In proportion to p50, with a buffer of 15% and fixed timeouts."""
    stages = {line["stage"] for line in log}
    medians_ms = {stage: median(line["elapsed_ms"] for line in log if line["stage"] == stage) for stage in stages}
    chain_ms = sum(medians_ms.values()) - medians_ms.get("features", 0)  # that one runs beside a longer one
    scale = 0.85 * plan["pipelines"]["p"]["budget_ms"] / chain_ms
    return with_times(plan, {(stage, "budget_ms"): scale * time_ms for stage, time_ms in medians_ms.items()})


def tuned(plan, log):
    changes, figures = propose(Plan.model_validate(plan), "p", logs.summary(log, 10_000).pipelines["p"].sample, ())
    return with_times(plan, changes, mode="enforce"), figures


@pytest.mark.usefixtures("virtual_dates")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
async def test_it_halves_the_avoidable_degraded_runs_and_predicts_its_own_share(workload):
    observing = with_times(WORKLOADS[workload], {}, mode="observe")
    log, *_ = await driven(observing, workload, 1200, seed=1)
    plan, figures = tuned(observing, log)
    usual = by_medians(WORKLOADS[workload], log)
    usual_log, _, usual_avoidable = await driven(usual, workload, 600, seed=2)
    _, degraded, avoidable = await driven(plan, workload, 1200, seed=2)
    predicted = figures["after"]["degraded"]
    print(f"\n{workload.__name__}: avoidable {usual_avoidable:.1%} by medians, {avoidable:.1%} tuned")
    print(f"degraded {degraded:.1%}, predicted {predicted:.1%}; {plan['pipelines']['p']['stages']}")
    assert avoidable <= usual_avoidable / 2 and abs(predicted - degraded) <= 0.02

    # From the log of the enforced plan, in which every slow call was stopped.
    plan, figures = tuned(usual, usual_log)
    _, degraded, avoidable = await driven(plan, workload, 600, seed=3)
    predicted = figures["after"]["degraded"]
    print(f"from an enforced log: avoidable {avoidable:.1%}; degraded {degraded:.1%}, predicted {predicted:.1%}")
    assert avoidable <= usual_avoidable / 2


@pytest.mark.usefixtures("virtual_dates")
async def test_a_fallback_that_is_added_later_does_not_take_the_calls_that_are_meant_to_borrow():
    def tight(rng):
        return [(0, {"first": straggling(300, 0.5)(rng)}), (0, {"last": straggling(30, 0.3, 0.08, 500)(rng)})]

    observing = with_times(plan_of(900, first={}, last={}), {}, mode="observe")
    plan, figures = tuned(observing, (await driven(observing, tight, 1000, seed=1))[0])
    last = plan["pipelines"]["p"]["stages"][1]
    last["fallback"] = [{"static": {"json": {}}}]
    _, degraded, _ = await driven(plan, tight, 1000, seed=2)
    assert last["breaker"]["slow_ms"] > last["budget_ms"] and abs(figures["after"]["degraded"] - degraded) <= 0.02
