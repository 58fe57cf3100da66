import gc
import uuid

from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.upstreams import STREAM, Llm, answers
from tests.support.virtual_time import pause


async def test_a_finished_run_keeps_no_object_that_the_collector_would_walk():
    rig = Rig(one_stage("http", 100), answers())
    for _ in range(20):
        await rig.call("/p/s/x", run=str(uuid.uuid4()))
    await pause(2000)
    runs = rig.stacks.runs["p"]
    assert len(runs) == len(runs._finished) == 20 and not any(map(gc.is_tracked, runs._finished._packed.values()))


async def test_late_calls_stay_late_and_their_run_is_counted_once():
    rig = Rig(five_stages(), answers())
    await rig.call("/chat/extraction/x", run="r")
    for _ in range(3):
        await pause(5000)
        assert (await rig.call("/chat/intent/x", run="r")).status == 504
    assert rig.metric("runs_total") == len(rig.log.of("run")) == len(rig.stacks.runs["chat"]._finished) == 1


async def test_a_finished_runs_pauses_are_part_of_its_clock():
    rig = Rig(one_stage("openai", 5000, until="first_token"), Llm(ttft=100, per_token=100, length=61))
    await rig.call(GENERATE, STREAM, run="r")
    await pause(2000)
    assert len(rig.stacks.runs["p"]._finished) == 1
    await rig.call(GENERATE, STREAM, run="r")
    assert 2800 <= rig.last_line["remaining_in_ms"] <= 2900


async def test_a_late_call_to_a_new_stage_of_a_run_with_pauses_stays_late_and_is_logged():
    plan = one_stage("openai", 500, until="first_token")
    plan["pipelines"]["p"]["budget_ms"] = 1000
    plan["pipelines"]["p"]["stages"].append({"name": "last", "upstream": "u", "budget_ms": 500})
    rig = Rig(plan, Llm(ttft=10, length=3))
    await rig.call("/p/last/v1/chat/completions", STREAM, run="r")
    await pause(3000)
    assert [(await rig.call(GENERATE, STREAM, run="r")).status for _ in range(3)] == [504] * 3
    assert (len(rig.log.of("call")), rig.in_flight) == (4, 0)
