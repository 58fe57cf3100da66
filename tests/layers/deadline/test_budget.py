import time

import pytest
from pytest import approx

from tests.support.rig import Rig, five_stages, one_stage
from tests.support.upstreams import answers, hangs
from tests.support.virtual_time import pause


@pytest.mark.parametrize(
    ("stage", "left", "allowance", "remaining"),
    [
        ("generation", 2900, 2400, 2900),
        ("generation", "2400.5", 2130.5, 2400.5),
        ("generation", "1.4e3", 1280, 1400),
        ("generation", "2900, 360", 300, 360),
        ("generation", None, 2000, 2770),
        ("intent", None, 80, 3000),
        ("intent", 99_999, 160, 3000),
        ("extraction", 90, 90, 90),
    ],
)
async def test_a_call_gets_its_allowance_and_passes_on_the_rest(stage, left, allowance, remaining):
    rig = Rig(five_stages(), answers(after=10))
    got = await rig.call(f"/chat/{stage}/x", left=left)
    assert rig.last_line["allowance_ms"] == allowance
    assert allowance - 4.01 <= rig.seen[0].told_ms <= allowance
    assert int(got.header("x-remaining-budget-ms")) == approx(remaining - 10, abs=1)


@pytest.mark.parametrize("left", ["soon", "nan", "inf", "1e999", "", "1_000", "1,500", "800ms", "9" * 500])
async def test_a_header_that_is_not_a_finite_number_is_refused(left):
    rig = Rig(five_stages(), answers())
    got = await rig.call("/chat/safety/x", left=left)
    assert (got.status, got.outcome, rig.seen) == (400, "rejected", [])
    assert "X-Remaining-Budget-Ms" in got.json["detail"]
    assert rig.metric("stage_duration_seconds_count") == 0


@pytest.mark.parametrize("left", [0, "-12.5", "0.5"])
async def test_with_no_time_left_no_upstream_is_called(left):
    rig = Rig(five_stages(), answers())
    late, optional = await rig.call("/chat/safety/x", left=left), await rig.call("/chat/extraction/x", left=left)
    assert (late.status, late.json["code"], optional.outcome, rig.seen) == (504, "no_time_left", "skipped", [])
    assert rig.last_line["attempts"] == []


async def test_an_id_charges_the_applications_own_time():
    rig = Rig(five_stages(), answers(after=20))
    await rig.call("/chat/intent/x", run="r")
    await pause(1580)
    await rig.call("/chat/generation/x", run="r")
    assert rig.last_line["remaining_in_ms"] == 1400 and rig.last_line["allowance_ms"] == 1280
    assert rig.seen[1].header("x-budget-id") == "r"


async def test_the_smaller_of_header_and_run_holds_and_the_first_header_starts_the_clock():
    rig = Rig(five_stages(), answers())
    for left, remaining in ((1000, 1000), (400, 400), (2500, 1000), (None, 1000)):
        await rig.call("/chat/retrieval/x", run="r", left=left)
        assert rig.last_line["remaining_in_ms"] == remaining


async def test_a_made_up_id_links_the_next_call_even_on_another_gateway(virtual_dates):
    rig, other = Rig(five_stages(), answers(after=20)), Rig(five_stages(), answers())
    first = await rig.call("/chat/retrieval/x")
    run = first.header("x-budget-id")
    assert rig.seen[0].header("x-budget-id") == run and not rig.last_line["linked"]
    assert len(rig.stacks.runs["chat"]) == 0
    await pause(1000)
    for gateway in (other, rig):
        await gateway.call("/chat/generation/x", run=run)
        assert gateway.last_line["remaining_in_ms"] == approx(2920 - 1020, abs=0.01)
    await pause(3000)
    assert [stage["stage"] for stage in rig.log.of("run")[0]["stages"]] == ["retrieval", "generation"]


async def test_a_made_up_id_means_nothing_to_another_pipeline():
    plan = five_stages()
    plan["pipelines"] |= one_stage("http", 500)["pipelines"]
    rig = Rig(plan, answers())
    run = (await rig.call("/chat/intent/x", left=50)).header("x-budget-id")
    await rig.call("/p/s/x", run=run)
    assert rig.last_line["remaining_in_ms"] == 500


async def test_an_overlong_id_is_refused():
    got = await Rig(five_stages(), hangs).call("/chat/intent/x", run="r" * 201)
    assert (got.status, got.json["code"]) == (400, "invalid_budget_id")


async def test_a_step_of_the_systems_clock_moves_no_deadline_and_gateways_agree_after_it(virtual_dates, monkeypatch):
    older, before = Rig(five_stages(), answers()), time.time
    under_way = (await older.call("/chat/intent/x")).header("x-budget-id")
    monkeypatch.setattr(time, "time", lambda: before() + 20)
    newer = Rig(five_stages(), answers())
    ids = [(await maker.call("/chat/intent/x")).header("x-budget-id") for maker in (older, newer)]
    await pause(1000)
    for reader, run in zip((newer, older, older), (*ids, under_way), strict=True):
        await reader.call("/chat/retrieval/x", run=run)
        assert reader.last_line["remaining_in_ms"] == approx(2000, abs=0.01)


@pytest.mark.parametrize(
    ("headers", "name"), [({"x-budget-id": "talk"}, "X-Budget-Id"), ({"x-session": "talk"}, "x-session")]
)
async def test_an_id_that_is_used_again_is_named_as_the_cause(virtual_dates, headers, name):
    rig = Rig(five_stages(correlate="X-Session"), answers())
    await rig.call("/chat/intent/x", headers=headers)
    await pause(4000)
    got = await rig.call("/chat/intent/x", headers=headers)
    assert f"Its {name} was first seen 4.0 s ago, at 09:23:20 UTC" in got.json["detail"]
    assert f"give each request a new {name}" in got.json["detail"] and got.header("x-budget-decisions") == "id_expired"
    assert "first seen" not in (await rig.call("/chat/intent/x", run="new", left=0)).json["detail"]
