"""The automatic limit against models of a server."""

import asyncio
from random import Random

from gateway.layers.admission.adaptive_limit import AutoLimit
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import poisson
from tests.support.upstreams import STREAM, Llm


def drive(limit, calls, *, workers=32, work_s=0.1, offered=1000, allowed_s=1.0, each=lambda _: None):
    """Returns the limit after each call. Calls beyond `workers` queue, and time out after `allowed_s`."""
    values = []
    for number in range(calls):
        limit.saw_load(load := min(limit.value, offered))
        if (took_s := work_s * max(load / workers, 1)) > allowed_s:
            limit.saw_overload(limit.epoch)
        else:
            limit.saw_latency(limit.epoch, "call", took_s, allowed_s)
        each(number)
        values.append(limit.value)
    return values


def settled():
    drive(limit := AutoLimit(0), 1000)
    return limit


def test_it_falls_within_a_few_windows_when_every_call_times_out():
    assert drive(settled(), 300, workers=1)[-1] <= 14


def test_a_server_that_slows_down_while_lightly_loaded_keeps_its_limit():
    limit = settled()
    assert min(drive(limit, 2000, work_s=0.3, offered=4) + drive(limit, 500, work_s=0.3)) >= 32


def test_a_server_that_slows_down_under_load_is_soon_used_in_full_again():
    assert min(drive(settled(), 800, work_s=0.3)[-100:]) >= 16


def test_a_rare_kind_of_call_that_varies_does_not_move_it():
    limit, rng = AutoLimit(0), Random(1)

    def rare(number):
        if number % 50 == 0:
            limit.saw_latency(limit.epoch, "rare", rng.lognormvariate(-3, 1), 1.0)

    values = drive(limit, 4000, each=rare)[1000:]
    assert sum(values) / len(values) >= 32


def test_a_tight_budget_keeps_the_queue_short_but_the_workers_busy():
    values = drive(AutoLimit(0), 4000, allowed_s=0.14)[1000:]
    assert sum(value > 1.3 * 32 for value in values) <= 0.25 * len(values) and sum(values) / len(values) >= 32


def test_an_upstream_that_is_over_its_budget_even_when_idle_keeps_its_limit():
    limit = AutoLimit(0)
    for _ in range(500):
        limit.saw_load(limit.value)
        limit.saw_latency(limit.epoch, "call", 0.15, 0.1)
    assert limit.value >= 32


def test_it_reaches_a_wide_servers_capacity_within_two_hundred_calls():
    assert drive(AutoLimit(0), 200)[-1] >= 32


def test_a_wait_that_is_tiny_beside_the_budget_may_grow_further():
    assert max(drive(AutoLimit(0), 3000, allowed_s=10)) >= 2.5 * 32


def test_a_first_token_that_slows_with_the_whole_batch_is_not_taken_for_a_queue():
    limit = AutoLimit(0)
    for _ in range(3000):
        limit.saw_load(limit.value)
        slowdown = 1 + 0.02 * limit.value
        limit.saw_latency(limit.epoch, "first token", 0.2 * slowdown, 2.0)
        limit.saw_pace(limit.epoch, "pace", 0.01 * slowdown, 0.1)
    assert limit.value >= 100


async def test_noisy_first_token_times_do_not_leave_a_model_server_idle():
    """It can write 120 tokens a second."""
    rng, slots = Random(4), asyncio.Semaphore(12)

    async def server(seen):
        async with slots:
            await Llm(ttft=100, per_token=100, length=rng.choice([5, 10, 30]))(seen)

    rig = Rig(one_stage("openai", 6000, upstream={"max_concurrency": "auto"}), server)
    await poisson(12, 40, lambda _: rig.call(GENERATE, STREAM), seed=4)
    before = rig.metric("tokens_total")
    traffic = asyncio.create_task(poisson(12, 60, lambda _: rig.call(GENERATE, STREAM), seed=13))
    await asyncio.sleep(60)
    tokens = rig.metric("tokens_total") - before
    await traffic
    assert tokens / 60 >= 0.95 * 120
