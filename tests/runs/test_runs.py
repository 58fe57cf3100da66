import asyncio
import gc
import weakref

from gateway.runs import table as runs
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.upstreams import CHAT, Llm, answers, hangs
from tests.support.virtual_time import pause

STAGES = ["intent", "retrieval", "generation", "safety", "extraction"]


async def test_a_run_is_logged_once_a_quiet_second_after_its_last_stage():
    rig = Rig(five_stages(), answers(after=30))
    for stage in STAGES:
        await rig.call(f"/chat/{stage}/x", run="r")
        await pause(10)
    await pause(980)
    assert rig.log.of("run") == []
    await pause(60_000)
    (run,) = rig.log.of("run")
    assert (run["elapsed_ms"], run["on_time"], run["result"], run["reached_last_stage"]) == (190, True, "whole", True)
    assert [(stage["stage"], stage["start_ms"]) for stage in run["stages"]] == [
        *zip(STAGES, range(0, 200, 40), strict=True)
    ]
    assert rig.metric("pipeline_duration_seconds_bucket", le="3.0") == 1


async def test_an_unfinished_run_is_logged_at_its_deadline_and_a_late_call_stays_late():
    rig = Rig(five_stages(), answers())
    await rig.call("/chat/intent/x", run="r")
    await pause(2990)
    assert rig.log.of("run") == []
    await pause(20)
    assert not rig.log.of("run")[0]["reached_last_stage"]
    await pause(55_000)
    assert (await rig.call("/chat/intent/x", run="r")).status == 504
    await pause(5000)
    assert len(rig.log.of("run")) == 1
    assert (await rig.call("/chat/intent/x", run="r")).status == 200


async def test_an_agent_loop_shares_one_budget_and_one_line():
    rig = Rig(one_stage("http", 1000), answers(after=300))
    statuses = [(await rig.call("/p/s/x", run="r")).status for _ in range(5)]
    await pause(2000)
    (run,) = rig.log.of("run")
    assert statuses == [200, 200, 200, 504, 504]
    assert (run["calls"], run["result"]) == (5, "failed")


async def test_side_by_side_calls_are_counted_once():
    rig = Rig(one_stage("http", 1000), answers(after=300))
    await asyncio.gather(*(rig.call("/p/s/x", run="r") for _ in range(300)))
    await pause(2000)
    (run,) = rig.log.of("run")
    assert (run["elapsed_ms"], run["calls"], len(run["stages"])) == (300, 300, 256)


async def test_a_cut_answer_is_shortened_and_an_apology_is_failed():
    rig = Rig(one_stage("openai", 300, fallback=[{"static": {"text": "Sorry."}}]), Llm())
    await rig.call("/p/s/v1/chat/completions", CHAT, run="cut")
    rig.upstream.handler = hangs
    await rig.call("/p/s/v1/chat/completions", CHAT, run="apology")
    await pause(2000)
    assert [(run["result"], run["on_time"]) for run in rig.log.of("run")] == [("shortened", True), ("failed", True)]


async def test_observe_mode_measures_a_run_that_overruns():
    rig = Rig(five_stages(mode="observe"), answers(after=900))
    for stage in STAGES:
        await rig.call(f"/chat/{stage}/x", run="r")
        await pause(200)
    await pause(2000)
    (run,) = rig.log.of("run")
    assert (run["elapsed_ms"], run["on_time"], run["calls"]) == (5300, False, 5)


async def test_a_full_table_logs_and_forgets_its_oldest_run(monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUNS", 3)
    rig = Rig(five_stages(), answers())
    for number in range(5):
        await rig.call("/chat/intent/x", run=f"r{number}")
    table = rig.stacks.runs["chat"]
    assert (len(table), table.evicted) == (3, 2)
    await pause(5000)
    assert sorted(run["budget_id"] for run in rig.log.of("run")) == [f"r{number}" for number in range(5)]


async def test_a_remembered_call_does_not_keep_its_request_alive():
    rig = Rig(one_stage("openai", 300, hedge={}, cache={}, fallback=["skip"]), Llm())
    for run in (None, "r"):
        await rig.call("/p/s/v1/chat/completions", CHAT, run=run)
    uploads = [weakref.ref(seen.request.upload) for seen in rig.seen]
    rig.seen.clear()
    await pause(1)
    gc.collect()
    assert [upload() for upload in uploads] == [None, None]
