"""Goodput past capacity. Run with -s for the figures."""

import asyncio
from collections import Counter
from random import Random

import pytest

from gateway.core import now
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.traffic import by_host, poisson, taking
from tests.support.upstreams import STREAM, Llm, Workers

LOW = {"x-budget-priority": "low"}


def limited(limit, server, budget_ms=250, kind="http", **stage):
    return Rig(one_stage(kind, budget_ms, upstream={"max_concurrency": limit}, **stage), server)


def spread(median_ms, sigma, seed=1):
    rng = Random(seed)
    return lambda _: median_ms * rng.lognormvariate(0, sigma)


async def good_per_second(rig, rate, seconds, seed=1):
    """Answers that came while calls were still arriving."""
    ends_at = now() + seconds

    async def is_good(_):
        return (await rig.call("/p/s/x")).status == 200 and now() <= ends_at

    return sum(await poisson(rate, seconds, is_good, seed)) / seconds


def limit_of(rig):
    return rig.metric("pool_limit")


@pytest.mark.parametrize("times", [3, 10])
@pytest.mark.parametrize(("limit", "least"), [(4, 0.95), ("auto", 0.9)])
async def test_goodput_holds_and_high_priority_is_on_time(times, limit, least):
    """Capacity is 100 calls a second, and high priority asks for 60 of them."""
    rig, rng, rate = limited(limit, Workers(4, 40), priority="high"), Random(times), 100 * times

    async def call(_):
        is_high = rng.random() < 60 / rate
        return is_high, await rig.call("/p/s/x", headers={} if is_high else LOW), now()

    ends_at, results = now() + 20, await poisson(rate, 20, call)
    goodput = sum(got.status == 200 and at <= ends_at for _, got, at in results) / 2000
    high = [got.status == 200 for is_high, got, _ in results if is_high]
    print(f"\n{times}x, limit {limit}: goodput {goodput:.1%}, high priority on time {sum(high)} of {len(high)}")
    assert goodput >= least and sum(high) >= 0.999 * len(high) and max(got.took for _, got, _ in results) <= 250


async def test_without_a_limit_the_same_load_gets_almost_nothing():
    goodput = await good_per_second(Rig(one_stage("http", 250), Workers(4, 40)), 300, 10)
    print(f"\n3x, no limit: goodput {goodput:.1f}%")
    assert goodput < 10


@pytest.mark.parametrize(("workers", "sigma"), [(1, 0.1), (4, 0.5), (32, 0.3), (8, 1.0)])
async def test_an_automatic_limit_finds_any_size_of_server_however_its_calls_vary(workers, sigma):
    server = Workers(workers, spread(200, sigma))
    rig, capacity = limited("auto", server, 4000), workers / (0.2 * 2.718 ** (sigma**2 / 2))
    await good_per_second(rig, 1.5 * capacity, 700 / capacity)
    share = await good_per_second(rig, 1.5 * capacity, 1200 / capacity, seed=2) / capacity
    print(f"\n{workers} workers, sigma {sigma}: goodput {share:.1%}, limit {limit_of(rig)}")
    assert share >= 0.9 and limit_of(rig) <= 4 * workers + 2


async def test_an_automatic_limit_follows_a_change_in_capacity():
    server = Workers(16, 200)
    rig = limited("auto", server, 1200)
    for workers, work_ms in ((16, 200), (4, 200), (16, 200), (16, 500), (16, 200)):
        server.resize(workers)
        server.work_ms, capacity = work_ms, workers * 1000 / work_ms
        await good_per_second(rig, 1.5 * capacity, 500 / capacity)
        share = await good_per_second(rig, 1.5 * capacity, 400 / capacity) / capacity
        print(f"\n{workers} workers of {work_ms} ms: goodput {share:.1%}, limit {limit_of(rig)}")
        assert share >= 0.9 and limit_of(rig) <= 3 * workers


async def test_an_automatic_limit_does_not_grow_while_it_is_not_needed_nor_shed_at_half_load():
    rig = limited("auto", Workers(8, spread(40, 0.3)))
    assert await good_per_second(rig, 95, 30) >= 0.995 * 95 and limit_of(rig) <= 32


async def test_an_automatic_limit_on_generation_goes_by_first_token_and_pace_and_not_by_length():
    rng, slots = Random(1), asyncio.Semaphore(12)

    async def server(seen):
        async with slots:
            await Llm(ttft=100, per_token=100, length=rng.choice([5, 10, 30]))(seen)

    rig = limited("auto", server, 6000, "openai")
    await poisson(20, 40, lambda _: rig.call(GENERATE, STREAM))
    before = rig.metric("tokens_total")
    traffic = asyncio.create_task(poisson(20, 40, lambda _: rig.call(GENERATE, STREAM), seed=2))
    await asyncio.sleep(40)
    tokens = rig.metric("tokens_total") - before
    await traffic
    print(f"\ngeneration: {tokens / 40 / 120:.1%} of the tokens that it can write, limit {limit_of(rig)}")
    assert tokens / 40 >= 0.9 * 120 and limit_of(rig) <= 24


async def test_an_automatic_limit_lets_a_batch_grow_and_slow_down_while_its_answers_fit():
    """At this rate 75 calls run at once, 2.5 times slower than one alone, and take half of their budget."""
    rig = limited("auto", Llm(ttft=250, per_token=250, length=8, slowdown=0.02), 10_000, "openai")
    results = await poisson(15, 110, lambda _: rig.call(GENERATE, STREAM))
    assert {(got.status, got.words) for got in results[-500:]} == {(200, 8)}


MEDIANS_MS = {"intent": 24, "retrieval": 45, "generation": 1000, "safety": 38, "extraction": 50}


class Pipeline:
    """The five stages on servers of their own, or in one pool. Capacity is about 25 runs a second."""

    def __init__(self, bottleneck):
        plan, rng = five_stages(borrow=True), Random(1)
        slots = {"intent": 8, "retrieval": 16, "generation": 100, "safety": 12, "extraction": 16}
        slots |= {"generation": {"generation": 25}, "safety": {"safety": 1}, "pool": {}}[bottleneck]
        plan["upstreams"] = {name: {"kind": "http", "urls": [f"http://{name}"]} for name in MEDIANS_MS}
        for stage in plan["pipelines"]["chat"]["stages"]:
            name = stage["upstream"] = stage["name"]
            plan["upstreams"][name] |= {"pool": "gpu"} if bottleneck == "pool" else {"max_concurrency": slots[name]}
        plan["pools"] = {"gpu": {"max_concurrency": 30}}
        self.servers = {
            name: Workers(slots[name], lambda _, median=median: median * rng.lognormvariate(0, 0.2))
            for name, median in MEDIANS_MS.items()
        }
        self.rig, self.results = Rig(plan, by_host(**self.servers)), {}

    async def run(self, number):
        for stage in MEDIANS_MS:
            if (got := await self.rig.call(f"/chat/{stage}/x", run=number)).status >= 400:
                break
        self.results[str(number)] = (got.status < 400, now())

    def wasted_share(self, since):
        spent = Counter()
        for seen, took_ms in (each for server in self.servers.values() for each in server.spent):
            spent[self.results[seen.header("x-budget-id")][0]] += took_ms * (seen.at >= since)
        return spent[False] / spent.total()


@pytest.mark.parametrize(
    ("bottleneck", "capacity", "least"), [("generation", 24.5, 0.95), ("pool", 25.4, 0.95), ("safety", 25.8, 0.75)]
)
async def test_at_three_times_capacity_little_work_goes_to_runs_that_fail_and_then_all_is_let_in_again(
    bottleneck, capacity, least
):
    pipeline, began_at, seconds = Pipeline(bottleneck), now(), 60 if bottleneck == "safety" else 30
    await poisson(75, seconds, pipeline.run)
    share = sum(ok and 2 < at - began_at <= seconds for ok, at in pipeline.results.values()) / (seconds - 2) / capacity
    wasted, at_once = (pipeline.wasted_share(began_at + after_s) for after_s in (5, 0))
    print(f"\n{bottleneck} is full: {wasted:.1%} of the work wasted, {at_once:.1%} from the start; goodput {share:.1%}")
    # When the last stage is the one that is full, a second's worth of runs is inside before anything can know.
    assert wasted <= 0.05 and (at_once <= 0.05 or bottleneck == "safety") and share >= least
    pipeline.results.clear()
    await poisson(10, 20, lambda number: pipeline.run(10_000 + number))
    assert sum(not ok for ok, _ in pipeline.results.values()) <= 2


@pytest.mark.parametrize("times", [0.8, 3])
async def test_generation_with_a_spare_model_beside_preempting_classifiers(times):
    """The pool serves 10.6 runs a second and the spare model 11.4."""
    plan, rng = five_stages(), Random(1)
    plan["upstreams"] = {
        "u": {"kind": "http", "urls": ["http://u"], "pool": "gpu"},
        "llm": {"kind": "openai", "urls": ["http://llm"], "pool": "gpu"},
        "spare": {"kind": "openai", "urls": ["http://spare"], "max_concurrency": 8},
    }
    plan["pools"] = {"gpu": {"max_concurrency": 16, "preempt": True}}
    stages = plan["pipelines"]["chat"]["stages"]
    stages[:] = [stage | {"priority": "high"} for stage in stages if stage["name"] != "retrieval"]
    chain = [{"upstream": "spare"}, {"static": {"text": "Sorry."}}]
    stages[1] |= {"upstream": "llm", "priority": "normal", "fallback": chain}
    classifier = taking(lambda: 35 * rng.lognormvariate(0, 0.2))
    rig = Rig(plan, by_host(u=classifier, llm=Llm(200, 300, length=5), spare=Llm(100, 150, length=5)))

    async def run(number):
        if (await rig.call("/chat/intent/x", run=number)).status != 200:
            return "refused"
        answer = await rig.call("/chat/generation/v1/chat/completions", STREAM, run=number)
        rest = [await rig.call(f"/chat/{stage}/x", run=number) for stage in ("safety", "extraction")]
        if answer.outcome == "static" or any(got.status != 200 for got in (answer, *rest)):
            return "failed"
        return "whole" if answer.words == 5 else "shortened"

    results = await poisson(22 * times, 45, run)
    counts = Counter(results[len(results) // 9 :])
    share = (counts["whole"] + counts["shortened"]) / 40 / 22 / min(times, 1)
    print(f"\n{times}x with a spare: goodput {share:.1%}; {dict(counts)}")
    assert share >= 0.85 and counts["failed"] + counts["shortened"] <= 0.1 * counts["whole"]
