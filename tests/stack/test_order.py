"""Any mix of layers, faults and departures: each call ends on time with one outcome, and nothing is left behind."""

import asyncio
from random import Random

import pytest

from gateway.core import Outcome
from tests.support.rig import Rig, one_stage
from tests.support.traffic import THREE, poisson, with_spare
from tests.support.upstreams import CHAT, STREAM, Llm, answers, breaks, chunk, hangs, streams, unreachable
from tests.support.virtual_time import pause

BUDGET_MS = 300
WRITE = ("unknown", {})
EMBED = ("embeddings", {"input": "a"})
WORD = chunk({"content": "Hi"})
STEPS = [{"upstream": "spare"}, {"upstream": "spare", "model": "x"}, "cache", "skip", {"static": {"text": "Sorry."}}]


def random_plan(rng):
    options = {
        "hedge": [None, {}, {"after_ms": 10, "max_extra": 1}],
        "retry": [None, {}, {"attempts": 4}],
        "breaker": [False, {}, {"window_s": 0.3, "min_calls": 4, "open_s": 0.2}],
        "cache": [None, None, {}, {"ttl_s": 0.2}],
        "first_token_ms": [None, None, 50],
        "idle_ms": [None, None, 50],
        "partial": [True, True, False],
        "tokens": [True, False, {"ms_per_token": 10, "ttft_ms": 100, "min": 5}],
        "batch": [None, {}, {"window_ms": 30, "max_size": 3}],
        "upstream": [{}, THREE],
    }
    stage = {key: rng.choice(values) for key, values in options.items()}
    pool = {"max_concurrency": rng.choice([1, 3, "auto"]), "preempt": True, "max_queue": rng.choice([0, 2, 100])}
    limited = rng.choice([{}, {"pool": "gpu"}, {"pool": "gpu", "forward": "priority"}])
    stage["upstream"] = stage["upstream"] | limited
    plan = one_stage("openai", BUDGET_MS, fallback=rng.sample(STEPS, rng.randint(0, 4)), **stage)
    return with_spare(plan, **rng.choice([{}, limited])) | {"pools": {"gpu": pool}}


def random_upstream(rng):
    # Times are multiples of 10 ms so that events often fall on the same instant.
    def healthy(seen):
        wait = 10 * rng.randint(0, 30 if rng.random() < 0.3 else 4)
        is_chat = seen.url.endswith("completions")
        return (Llm(ttft=wait, length=rng.choice([1, 5, 500])) if is_chat else answers(after=wait))(seen)

    faults = [
        *(hangs, breaks, unreachable, streams(then=hangs), streams(WORD, then=breaks), streams(WORD, then=hangs)),
        *(answers(after=20, status=status) for status in (400, 429, 500, 503)),
        streams({"error": {"code": 500}}),
    ]
    fault_share = rng.choice([0.05, 0.3, 0.8])
    return lambda seen: (rng.choice(faults) if rng.random() < fault_share else healthy)(seen)


@pytest.mark.parametrize("seed", range(100))
async def test_every_call_ends_on_time_with_one_outcome_and_leaves_nothing(seed):
    rng, tasks_before = Random(seed), asyncio.all_tasks()
    rig = Rig(random_plan(rng), random_upstream(rng))
    watching = asyncio.create_task(rig.stacks.upstreams.watch_replicas())

    async def call(number):
        route, body = rng.choice([("chat/completions", CHAT), ("chat/completions", STREAM), *[EMBED] * 2, WRITE])
        left = rng.choice([None, None, 0, 20, 100])
        leave_after = rng.choice([None, None, None, 10 * rng.randint(0, 30)])
        seed = number if (route, body) == WRITE else rng.randrange(3)
        headers = {"x-budget-priority": rng.choice([None, None, "low"])}
        got = await rig.call(
            f"/p/s/v1/{route}", body | {"seed": seed}, left=left, leave_after=leave_after, headers=headers
        )
        assert got.took <= (BUDGET_MS if left is None else left) + 1e-6
        assert leave_after is not None or got.outcome in list(Outcome)

    calls = await poisson(rate := rng.choice([50, 500]), 100 / rate, call, seed)
    watching.cancel()
    await pause(1)
    lines = rig.log.of("call")
    assert len(lines) == rig.metric("calls_total") == len(calls)
    assert not [line for line in lines if line.get("error") == "internal_error"]
    assert rig.metric("pool_slots_in_use") == rig.metric("pool_queued") == 0
    assert rig.in_flight == 0 and all(seen.task.done() for seen in rig.seen)
    writes = [seen.body for seen in rig.seen if seen.url.endswith("unknown") and not seen.was_refused]
    assert len(writes) == len(set(writes))
    assert asyncio.all_tasks() == tasks_before
    assert not any(breaker._is_probing for _, breaker in rig.stacks.registry.all("breaker"))
