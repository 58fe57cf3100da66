"""What the live page is given."""

import json

from pytest import approx

from gateway.telemetry import history
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.upstreams import answers
from tests.support.virtual_time import pause


async def as_asked(seen):
    await answers(after=seen.json["ms"])(seen)


def ids(waterfalls):
    return [waterfall.id for waterfall in waterfalls]


async def test_a_run_shows_while_it_is_under_way_and_keeps_a_call_that_comes_after_its_end():
    rig = Rig(five_stages(), answers(after=10))
    await rig.call("/chat/intent/x", run="r")
    (waterfall,) = rig.recorder.history["chat"].latest()
    assert waterfall.run is None and len(waterfall.calls) == 1
    await pause(5000)
    await rig.call("/chat/safety/x", run="r")
    await pause(2000)
    assert (waterfall.run["calls"], waterfall.run["result"], waterfall.run["on_time"]) == (2, "failed", False)
    assert rig.recorder.history["chat"].degraded() == [waterfall]
    assert [json.loads(call)["outcome"] for call in waterfall.calls] == ["ok", "timeout"]


async def test_a_made_up_id_joins_its_first_call_to_the_run_and_an_id_used_again_starts_afresh():
    rig = Rig(five_stages(), answers())
    made_up = (await rig.call("/chat/intent/x")).header("x-budget-id")
    for run in (made_up, "r"):
        await rig.call("/chat/safety/x", run=run)
    await pause(100_000)
    await rig.call("/chat/intent/x", run="r")
    shown = rig.recorder.history["chat"].latest()
    assert [(each.id, len(each.calls), bool(each.run)) for each in shown] == [
        ("r", 1, False),
        (made_up, 2, True),
        ("r", 1, True),  # among the slowest
    ]


async def test_the_slowest_outlive_the_latest_but_not_a_quarter_of_an_hour(monkeypatch):
    monkeypatch.setattr(history, "MAX_CALLS", 20)
    rig = Rig(one_stage("http", 1000), as_asked)
    kept = rig.recorder.history["p"]
    for number, took_ms in enumerate([900, 1, 700, *[20] * 50]):
        await rig.call("/p/s/x", {"ms": took_ms}, run=f"run-{number}")
    await pause(2000)
    assert ids(kept.slowest())[:2] == ["run-0", "run-2"] and all(each.run for each in kept.slowest())
    assert ids(kept.latest()) == [f"run-{number}" for number in range(52, 37, -1)]
    assert ids(kept.latest("run-0")) == ["run-0"] and "run-1" not in ids(kept.latest("run-1"))
    await pause(16 * 60_000)
    assert kept.slowest() == []


async def test_a_long_run_keeps_its_first_and_its_last_calls_and_all_of_its_time():
    rig = Rig(one_stage("http", 60_000), as_asked)
    for took_ms in [*[1] * 300, 1500]:
        await rig.call("/p/s/x", {"ms": took_ms}, run="Loop")
    await pause(2000)
    (waterfall,) = rig.recorder.history["p"].latest("loop")
    assert len(waterfall.calls) == 256 and json.loads(waterfall.calls[-1])["elapsed_ms"] == 1500
    assert rig.metric("run_stage_seconds_total") == approx(1.8)


async def test_an_exact_id_comes_before_the_many_that_hold_it():
    rig = Rig(one_stage("http", 1000), answers())
    for run in ["7", *(f"7{number}" for number in range(40))]:
        await rig.call("/p/s/x", run=run)
    assert ids(rig.recorder.history["p"].latest("7"))[:2] == ["7", "739"]


async def test_figures_are_exact_and_cover_five_minutes():
    rig = Rig(one_stage("http", 100, breaker=False), as_asked)
    figures = rig.recorder.stats["p"]
    for number, took_ms in enumerate([*range(1, 20), 500]):
        await rig.call("/p/s/x", {"ms": took_ms}, run=f"run-{number}")
    await pause(2000)
    stage, runs = figures.of_stages()["s"], figures.of_runs()
    assert stage["elapsed_ms"] == runs["elapsed_ms"] == approx({"p50": 10, "p95": 19, "p99": 98})
    assert (stage["results"], stage["errors"]) == ({"whole": 19, "failed": 1}, {"deadline_exceeded": 1})
    assert (runs["count"], runs["missed"], runs["mean_stage_ms"]) == (20, 1, {"s": approx(14.4)})
    await pause(300_000)
    assert figures.of_runs() == figures.of_stages()["s"] == {"count": 0}
