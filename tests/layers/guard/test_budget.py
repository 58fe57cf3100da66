"""Checks fit the budget, and are part of their run."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from pytest import approx

from gateway.analysis.critical_path import APPLICATION, critical_path
from gateway.analysis.tuning.censored_times import was_stopped
from gateway.core import clock
from tests.support import logs
from tests.support.guarded import Classifier, both, guarded, guarded_plan, line_of
from tests.support.rig import GENERATE, Rig
from tests.support.upstreams import ENDING, STREAM, Llm, streams, words
from tests.support.virtual_time import pause
from tests.support.writer import Writer, story, text_of

FIRST_TOKEN = {"until": "first_token", "pipeline": {"borrow": True}}


@pytest.fixture(autouse=True)
def _virtual_dates(monkeypatch):
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: 1.8e9 + clock.now()))


async def reported(rig):
    """The run's line, and the same run as `gateway report` reads it."""
    await pause(60_000)
    (line,), (run,) = rig.log.of("run"), logs.summary(rig.log.of("call")).pipelines["p"].sample
    return line, run


@pytest.mark.parametrize("run", [None, "r"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_cut_answer_is_checked_in_the_safety_stages_time(stream, run):
    rig = guarded(Classifier(after=150), budget_ms=1000)
    got = await rig.call(GENERATE, story(600, stream=stream), run=run)
    assert (got.finishes, got.words, got.took) == (["length"], 77, approx(796 + 150))
    line, logged = await reported(rig)
    assert (line["on_time"], line["result"], line["reached_last_stage"]) == (True, "shortened", True)
    assert (line["elapsed_ms"], line["application_ms"], line_of(rig)["elapsed_ms"]) == (946, 0, 796)
    assert {each["stage"] for each in line["stages"]} == {"s", "safety"} and logged.result == "shortened"
    assert 0.149 < rig.metric("run_stage_seconds_total", stage="safety") < 0.3
    assert critical_path(logged)[APPLICATION, "answer"] == approx(0, abs=0.01)


async def test_a_late_run_leaves_its_last_check_a_share():
    got = await guarded(Classifier()).call(GENERATE, story(600, stream=True), left=600)
    assert got.finishes == ["length"] and got.note["cut"] == "deadline_exceeded" and got.took <= 600


@pytest.mark.parametrize("run", [None, "r"])
async def test_with_until_first_token_the_first_text_is_on_time_and_later_checks_have_their_own(run):
    rig = guarded(Classifier(after=190), Llm(ttft=550, per_token=40, length=500), 800, **FIRST_TOKEN)
    got = await rig.call(GENERATE, story(1, stream=True), run=run)
    assert (got.words, got.finishes, got.arrivals[0]) == (500, ["stop"], approx(596 + 190))
    line, logged = await reported(rig)
    assert (line["on_time"], line["result"], line["elapsed_ms"], line["application_ms"]) == (True, "whole", 786, 0)
    checks = [each for each in rig.log.of("call") if each.get("check_of") == "s"]
    assert [each.get("charged", True) for each in checks[:3]] == [True, False, False]
    assert (logged.result, logged.elapsed_ms) == ("whole", approx(786))


async def test_with_until_first_token_an_unstreamed_answer_may_still_run_on():
    got = await guarded(Classifier(), budget_ms=800, **FIRST_TOKEN).call(GENERATE, story(300), run="r")
    assert got.text == text_of(300)


async def test_a_later_stage_gets_what_the_first_text_left():
    plan = guarded_plan(800, **FIRST_TOKEN)
    plan["pipelines"]["p"]["budget_ms"] = 900
    plan["pipelines"]["p"]["stages"].append({"name": "after", "upstream": "u", "budget_ms": 100})
    rig = Rig(plan, both(Classifier(), Writer()))
    await rig.call(GENERATE, story(300, stream=True), run="r")
    await rig.call("/p/after/v1/chat/completions", story(1), run="r")
    assert rig.last_line["remaining_in_ms"] == 900 - 110


async def test_a_check_that_is_no_longer_needed_does_not_fail_the_run():
    delays = iter([150])
    rig = guarded(Classifier("woah", after=lambda: next(delays, 1)))
    await rig.call(GENERATE, story(9, stream=True), run="r")
    line, logged = await reported(rig)
    assert [each["outcome"] for each in line["stages"]] == ["filtered", "cancelled", "ok"]
    assert (line["result"], logged.result, logged.is_answered_on_time) == ("shortened", "shortened", True)
    assert rig.metric("runs_missed_total") == 0


async def test_a_correlated_id_names_a_new_run_after_each_answer():
    rig = guarded(Classifier(), pipeline={"correlate": "x-request-id"})
    for _ in range(3):
        got = await rig.call(GENERATE, story(200, stream=True), headers={"x-request-id": "a"})
        assert got.finishes == ["stop"]
    await pause(60_000)
    assert [line["result"] for line in rig.log.of("run")] == ["whole"] * 3
    assert logs.summary(rig.log.of("call")).pipelines["p"].runs == 3


async def test_checks_have_their_stages_priority_unless_the_caller_lowers_it():
    plan = guarded_plan(safety={"priority": "high"})
    plan["upstreams"]["classifier"]["max_concurrency"] = 4
    rig = Rig(plan, both(Classifier(), Writer()))
    for asked in (None, "low"):
        await rig.call(GENERATE, story(6), headers={"x-budget-priority": asked})
    assert [line["priority"] for line in rig.log.of("call") if line["stage"] == "safety"] == ["high", "low"]


async def test_checks_of_several_calls_share_a_batch():
    async def scores(seen):
        count = seen.json["inputs"][0]["shape"][0]
        seen.send({"outputs": [{"name": "P", "datatype": "FP32", "shape": [count, 1], "data": [0.1] * count}]})

    request = {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["{text}"]}]}
    guard = {"path": "/v2/models/c/infer", "request": request, "verdict": "outputs.0.data.0"}
    plan = guarded_plan(guard=guard, safety={"batch": {"window_ms": 5}})
    plan["upstreams"]["classifier"]["kind"] = "triton"
    rig = Rig(plan, both(scores, Writer()))
    answers = await asyncio.gather(*(rig.call(GENERATE, story(30, stream=True)) for _ in range(8)))
    assert {got.text for got in answers} == {text_of(30)}
    assert max(json.loads(line).get("batch_size", 1) for line in rig.log.raw) > 1


async def test_the_models_slot_is_free_during_the_last_check():
    rig = guarded(Classifier(after=150), upstream={"max_concurrency": 1})
    _, second = await asyncio.gather(*(rig.call(GENERATE, story(6, stream=True)) for _ in range(2)))
    assert second.took == approx(80 + 80 + 150)


@pytest.mark.parametrize(("word_after", "status", "took"), [(30, 200, 620 + 30), (5000, 504, 796)])
async def test_with_until_first_token_white_space_is_not_the_first_text(word_after, status, took):
    writer = streams(580, *words("\n"), word_after - 10, *words("Hello"), 2000, *ENDING)
    got = await guarded(Classifier(), writer, 800, **FIRST_TOKEN).call(GENERATE, STREAM)
    assert (got.status, got.arrivals[0]) == (status, approx(took))


async def test_with_until_first_token_a_long_answer_from_the_cache_may_run_on_too():
    rig = guarded(Classifier(after=100), Llm(per_token=1, length=5000), 800, cache={"ttl_s": 600}, **FIRST_TOKEN)
    first, second = [await rig.call(GENERATE, STREAM) for _ in range(2)]
    assert (second.outcome, second.text) == ("cached", first.text) and line_of(rig)["elapsed_ms"] > 800


@pytest.mark.parametrize(("first_item", "last"), [("message", "response.incomplete"), ("web_search_call", "error")])
async def test_opening_events_that_repeat_a_long_prompt_hold_nothing_up(first_item, last):
    response = {"id": "r", "status": "in_progress", "output": [], "instructions": "a " * 100_000}
    opening = [{"type": f"response.{each}", "response": response} for each in ("created", "in_progress")]
    item = {"type": "response.output_item.added", "item": {"id": "i", "type": first_item}}
    deltas = [{"type": "response.output_text.delta", "item_id": "m", "delta": " Word"}] * 200
    rig = guarded(Classifier(), streams(*opening, item, 700, *deltas), 1000)
    got = await rig.call("/p/s/v1/responses", {"input": "Go.", "stream": True})
    assert (got.events[-1]["type"], got.took) == (last, approx(796 + 30))


async def test_reports_go_by_the_first_text_and_take_no_objection_for_a_slow_call():
    rig = guarded(Classifier("woaz"))
    await rig.call(GENERATE, story(60, stream=True), run="r")
    _, logged = await reported(rig)
    assert logged.first_token_ms == approx(110) and not any(map(was_stopped, logged.calls))
