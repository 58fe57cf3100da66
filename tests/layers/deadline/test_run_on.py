"""A server that loads a model on first use, and gives that up when the caller leaves."""

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import by_host, with_spare
from tests.support.upstreams import CHAT, Llm, answers, hangs, streams
from tests.support.virtual_time import pause

EMBED = "/p/s/v1/embeddings"


class Lazy:
    def __init__(self, handler):
        self.handler, self.loaded = handler, set()

    async def __call__(self, seen):
        if (model := seen.json["model"]) not in self.loaded:
            await pause(2000)
            self.loaded.add(model)
        await self.handler(seen)


async def calls(rig, count, path=EMBED, body=CHAT, gap_ms=300):
    results = []
    for _ in range(count):
        results.append(await rig.call(path, body))
        await pause(gap_ms)
    return results


def left_running(rig):
    return [n for n, line in enumerate(rig.log.of("call")) if "run_on" in str(line["decisions"])]


async def test_the_fourth_call_loads_the_model_and_every_caller_keeps_its_deadline():
    rig = Rig(one_stage("openai", 150), Lazy(answers()))
    results = await calls(rig, 12)
    assert results[-1].status == 200 and max(got.took for got in results) <= 150
    assert left_running(rig) == [3] and len(rig.seen) == 12


async def test_a_model_loads_although_its_fallback_always_overtakes_it():
    plan = with_spare(one_stage("openai", 600, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, by_host(u=Lazy(Llm(length=5)), spare=Llm(length=5)))
    results = await calls(rig, 12, GENERATE)
    assert [results[0].outcome, results[-1].outcome] == ["fallback", "ok"]


async def test_answers_of_another_model_do_not_hide_a_cold_one():
    rig = Rig(one_stage("openai", 150, breaker=False), server := Lazy(answers()))
    server.loaded.add("warm")
    for _ in range(12):
        await calls(rig, 1, body={"model": "warm"}, gap_ms=0)
        await calls(rig, 1)
    assert server.loaded == {"warm", "m"}


async def test_one_request_runs_on_at_a_time_and_only_for_five_minutes():
    rig = Rig(one_stage("openai", 150, breaker=False), hangs)
    await calls(rig, 35, gap_ms=10_000)
    assert left_running(rig) == [3] and rig.seen[3].aborted_at - rig.seen[3].at == pytest.approx(300.15, abs=0.01)


@pytest.mark.parametrize(
    ("path", "body", "server"),
    [("/p/s/v1/responses", CHAT | {"store": True}, hangs), (GENERATE, CHAT, streams(then=hangs))],
    ids=["not safe to repeat", "the server has sent a head"],
)
async def test_other_requests_end_at_their_deadline(path, body, server):
    rig = Rig(one_stage("openai", 150, breaker=False), server)
    await calls(rig, 8, path, body)
    assert all(seen.aborted_at - seen.at <= 0.15 for seen in rig.seen) and len(rig.seen) == 8


async def test_callers_that_leave_say_nothing_about_the_model():
    rig = Rig(one_stage("openai", 150), hangs)
    for _ in range(6):
        await rig.call(EMBED, CHAT, leave_after=5)
    assert not left_running(rig)
