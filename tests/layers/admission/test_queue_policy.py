import asyncio

from gateway.core.priority import Priority
from gateway.layers.admission.adaptive_limit import Limit
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.admission.queue import Queue, Rank, Waiter
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.traffic import by_host, poisson
from tests.support.upstreams import answers
from tests.support.virtual_time import pause


def waiter(priority=Priority.NORMAL):
    """It signals an overload from time 1."""
    return Waiter(Rank.of(priority, 0), 100, 1, 0, 0.1, lambda: None)


def test_a_full_queue_drops_its_newest_in_a_burst_and_its_oldest_in_an_overload():
    queue, oldest, newest = Queue(), waiter(), waiter()
    queue.add(oldest)
    queue.add(newest)
    assert (queue.last(0), queue.last(2)) == (newest, oldest)


def test_preemption_reserves_at_most_a_quarter_of_the_pool():
    limiter = ConcurrencyLimiter("gpu")
    limiter.follow(Limit(8), 0, 10, 0, preempts=True)
    for _ in range(8):
        limiter.take(Priority.LOW, 0).cut = lambda: True
    assert all(limiter.preempt(waiter(Priority.HIGH), 0) for _ in range(6))
    assert limiter.size_for(Priority.LOW) == 6


async def test_a_spike_after_a_quiet_spell_is_shed_at_once():
    rig = Rig(one_stage("http", 250, upstream={"max_concurrency": 1}), answers(after=100))
    for _ in range(11):
        await asyncio.gather(rig.call("/p/s/x"), rig.call("/p/s/x"))
    await pause(60_000)
    results = await asyncio.gather(*(rig.call("/p/s/x") for _ in range(10)))
    assert (results[-1].outcome, results[-1].took) == ("shed", 0)


async def test_free_slots_behind_an_open_breaker_do_not_let_runs_in():
    plan = five_stages()
    plan["upstreams"] |= {
        name: {"kind": "http", "urls": [f"http://{name}"], "max_concurrency": 1} for name in ("llm", "spare")
    }
    plan["pipelines"]["chat"]["stages"][2] |= {
        "upstream": "llm",
        "idempotent": True,
        "fallback": [{"upstream": "spare"}],
        "breaker": {"open_s": 60},
    }
    rig = Rig(plan, by_host(u=answers(), llm=answers(status=500), spare=answers(after=500)))
    await poisson(1, 30, lambda _: rig.call("/chat/generation/x"))
    flood = asyncio.gather(*(rig.call("/chat/generation/x") for _ in range(8)))
    await pause(10)
    assert (await rig.call("/chat/intent/x", run="new")).status == 503
    await flood


async def test_one_hurried_call_does_not_close_a_pipeline_to_new_runs():
    plan = five_stages()
    plan["upstreams"]["llm"] = {"kind": "http", "urls": ["http://llm"], "max_concurrency": 1}
    plan["pipelines"]["chat"]["stages"][2] |= {"upstream": "llm", "min_ms": 10}
    rig = Rig(plan, by_host(u=answers(), llm=answers(after=50)))
    for _ in range(10):
        await rig.call("/chat/generation/x")
    burst = asyncio.gather(*(rig.call("/chat/generation/x", left=left) for left in [None] * 4 + [300]))
    await pause(10)
    assert (await rig.call("/chat/intent/x", run="new")).status == 200
    await burst
