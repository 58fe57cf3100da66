import asyncio
import re
from datetime import datetime
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.exposition import choose_encoder
from pytest import approx

from gateway.telemetry import scrape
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
        "queue_ms": 0,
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


async def test_a_runs_time_is_split_with_overlapping_calls_counted_once():
    plan = five_stages(mode="observe")

    async def handler(seen):
        await answers(after=seen.json["ms"])(seen)

    async def call(stage, start_ms, took_ms):
        await pause(start_ms)
        await rig.call(f"/chat/{stage}/x", {"ms": took_ms}, run="r")

    rig = Rig(plan, handler)
    # Intent lies inside retrieval, and safety outlasts the generation that it overlaps.
    await asyncio.gather(
        call("retrieval", 0, 100), call("intent", 10, 50), call("generation", 130, 500), call("safety", 600, 70)
    )
    await pause(20_000)
    spent = {stage: rig.metric("run_stage_seconds_total", stage=stage) for stage in rig.stacks.endpoints["chat"]}
    assert spent == approx({"intent": 0, "retrieval": 0.1, "generation": 0.47, "safety": 0.07, "extraction": 0})
    assert rig.metric("run_application_seconds_total") == approx(0.03)
    assert rig.log.of("run")[0]["application_ms"] == approx(30)


@pytest.mark.parametrize(
    ("handler", "leave_after", "answer", "missed"),
    [
        (answers(), None, "whole", 0),
        (answers(after=500), None, "failed", 1),
        (answers(status=500), None, "failed", 1),
        (answers(status=429), None, "failed", 1),
        (answers(status=401), None, "refused", 0),
        (answers(after=50), 10, None, 0),
    ],
)
async def test_what_the_caller_did_wrong_counts_against_no_target(handler, leave_after, answer, missed):
    rig = Rig(one_stage("http", 100), handler)
    await rig.call("/p/s/x", run="r", leave_after=leave_after)
    await pause(2000)
    counted = [
        result for result in ("whole", "shortened", "failed", "refused") if rig.metric("answers_total", result=result)
    ]
    assert counted == ([answer] if answer else [])
    assert (rig.metric("runs_missed_total"), rig.metric("runs_total")) == (missed, 1)


async def test_a_run_that_is_whole_but_late_is_missed():
    rig = Rig(one_stage("http", 100, mode="observe"), answers(after=150))
    await rig.call("/p/s/x", run="r")
    await pause(2000)
    assert (rig.metric("runs_total", result="whole"), rig.metric("runs_missed_total")) == (1, 1)


async def test_a_run_that_the_application_makes_late_is_logged_at_its_deadline_and_counted_as_it_ended():
    rig = Rig(five_stages(), answers(after=10))
    for run in ("stalls", "stops"):
        await rig.call("/chat/intent/x", run=run)
    await pause(7990)
    assert len(rig.log.of("run")) == 2 and rig.metric("runs_total") == 0
    await rig.call("/chat/retrieval/x", run="stalls")
    await pause(10_000)
    assert rig.metric("runs_total", result="failed", on_time="false") == rig.metric("runs_missed_total") == 1
    assert rig.metric("runs_total", result="whole", on_time="true") == 1 and len(rig.log.of("run")) == 2
    assert rig.metric("run_application_seconds_total") == approx(8)
    assert rig.metric("pipeline_duration_seconds_sum") == approx(8.02)


@pytest.mark.parametrize("accept", ["", "application/openmetrics-text;version=1.0.0"])
async def test_a_scrape_in_slices_is_the_same_page(accept, monkeypatch):
    monkeypatch.setattr(scrape, "_SAMPLES_AT_A_TIME", 7)
    rig = Rig(five_stages(), answers())
    await rig.call("/chat/intent/x")
    registry, (encode, _) = rig.recorder.metrics.registry, choose_encoder(accept)
    pages = [(await scrape.scrape(registry, accept))[0], encode(registry)]
    assert len({re.sub(rb"(?m)^process_.*$", b"", page) for page in pages}) == 1


async def test_a_breaker_that_no_call_probes_is_marked_idle():
    rig = Rig(one_stage("http", 100), answers(status=500))
    for _ in range(20):
        await rig.call("/p/s/x")
    assert (rig.metric("breaker_open"), rig.metric("breaker_idle")) == (1, 0)
    await pause(60_000)
    assert (rig.metric("breaker_open"), rig.metric("breaker_idle")) == (1, 1)


async def test_a_slow_upload_is_not_queue_time():
    rig = Rig(one_stage("http", 500), answers(after=20))
    got = await rig.call("/p/s/x", (b"{", 100, b"}"))
    assert got.header("server-timing") == "queue;dur=0, upstream;dur=20.0, gateway;dur=100.0"
    assert (rig.metric("queue_wait_seconds_count"), rig.metric("queue_wait_seconds_sum")) == (1, 0)


async def test_the_plans_targets_and_owners_are_metrics():
    rig = Rig(five_stages(targets={"p95_ms": 2345, "on_time": "99.9%"}), None)
    assert rig.metric("pipeline_target_seconds", percentile="p95") == 2.345
    assert rig.metric("pipeline_on_time_target_ratio") == 0.999
    assert rig.metric("stage_info", owner="trust") == rig.metric("stage_info", stage="safety") == 1
    assert b'le="2.345"' in generate_latest(rig.recorder.metrics.registry)


async def test_the_docs_name_every_metric():
    families = Rig(five_stages(), None).recorder.metrics.registry.collect()
    names = {family.name for family in families if family.name.startswith("gateway_")}
    assert [name for name in names if not re.search(rf"`{name}(_total)?`", DOCS.read_text())] == []
