import re
from datetime import datetime
from pathlib import Path

from pytest import approx

from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.upstreams import CHAT, Llm, answers
from tests.support.virtual_time import pause

DOCS = Path(__file__).parents[2] / "docs" / "telemetry.md"


async def test_a_call_line_has_the_stored_formats_fields():
    rig = Rig(five_stages(), answers(after=30))
    await rig.call("/chat/safety/x", {}, run="r", left=1000)
    line = rig.last_line
    assert datetime.fromisoformat(line.pop("ts")).tzinfo is not None
    assert line == {
        "v": 1,
        "event": "call",
        "pipeline": "chat",
        "stage": "safety",
        "budget_id": "r",
        "linked": True,
        "budget_ms": 3000,
        "remaining_in_ms": 1000,
        "allowance_ms": 120,
        "elapsed_ms": 30,
        "remaining_out_ms": 970,
        "outcome": "ok",
        "status": 200,
        "owner": "trust",
        "request_bytes": 2,
        "decisions": [],
        "attempts": [
            {"upstream": "u", "replica": "http://u", "role": "first", "start_ms": 0, "elapsed_ms": 30, "status": 200}
        ],
    }


async def test_the_log_holds_no_prompt_answer_or_credential():
    plan = one_stage("openai", 300, upstream={"headers": {"Api-Key": "s3cret"}}, fallback=["skip"])
    rig = Rig(plan, answers({"error": {"message": "s3cret"}}, status=500))
    for path in (GENERATE + "?key=s3cret", "/p/s/s3cret", "/s3cret", "/p/s/v1/models/s3cret"):
        await rig.call(path, CHAT | {"model": "s3cret", "user": "s3cret"}, headers={"authorization": "s3cret"})
    await rig.call(GENERATE, left="s3cret")
    assert len(rig.log.raw) == 5 and b"s3cret" not in b"".join(rig.log.raw)


async def test_an_id_stays_text():
    rig, run = Rig(five_stages(), answers()), 'é "}, {\\n <b>'
    got = await rig.call("/chat/intent/x", run=run)
    assert rig.last_line["budget_id"] == got.header("x-budget-id") == run


async def test_histograms_have_an_edge_at_each_budget():
    rig = Rig(five_stages(mode="observe"), None)
    for took in (50, 149, 151):
        rig.upstream.handler = answers(after=took)
        await rig.call("/chat/retrieval/x")
    assert rig.metric("stage_duration_seconds_bucket", stage="retrieval", le="0.15") == 2
    use = [rig.metric("stage_budget_utilization_ratio_bucket", le=edge) for edge in ("0.4", "0.85", "1.0", "+Inf")]
    assert use == [1, 1, 2, 3] and rig.metric("stage_budget_seconds", stage="retrieval") == 0.15


async def test_generation_is_measured_by_first_token_and_pace():
    rig = Rig(one_stage("openai", 1000), Llm(length=20))
    await rig.call(GENERATE, CHAT, run="r")
    await pause(2000)
    sums = [
        rig.metric(f"{name}_seconds_sum") for name in ("time_to_first_token", "time_per_token", "pipeline_duration")
    ]
    assert sums == approx([0.03, 0.01, 0.22])
    assert (rig.metric("tokens_total"), rig.metric("runs_total", result="whole", on_time="true")) == (20, 1)


async def test_the_docs_name_every_metric():
    families = Rig(five_stages(), None).recorder.metrics.registry.collect()
    names = {family.name for family in families if family.name.startswith("gateway_")}
    assert [name for name in names if not re.search(rf"`{name}(_total)?`", DOCS.read_text())] == []
