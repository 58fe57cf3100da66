"""The worked example of docs/architecture.md: a layer that asks another stage of its run."""

from dataclasses import replace

import pytest
from pytest import approx

from gateway.core import Call, Outcome, Reply, Service
from gateway.core.failures import Rejected
from gateway.layers.call_stage import stage_caller
from gateway.layers.resilience.fallback import fallback
from gateway.layers.site import Site
from gateway.stack import order
from tests.support.rig import Rig, five_stages
from tests.support.upstreams import answers, hangs
from tests.support.virtual_time import pause


def screen(site: Site) -> Service:
    inner = site.inner()
    if site.stage.planned.name != "generation" or "safety" not in site.pipeline.stages:
        return inner
    ask_safety = stage_caller(site, "safety")

    async def screened(call: Call) -> Reply:
        answer = await ask_safety(call, replace(call.request, path="/classify", route="/classify"))
        answer.close(Outcome.OK)
        if answer.is_error:
            raise Rejected(400, "invalid_query", "The safety stage refused this request.")
        return await inner(call)

    return screened


@pytest.fixture(autouse=True)
def _with_the_layer(monkeypatch):
    at = [layer for layer, _ in order.ORDER].index(fallback)
    monkeypatch.setattr(order, "ORDER", (*order.ORDER[:at], (screen, order.ENFORCED), *order.ORDER[at:]))


async def test_the_other_stage_has_its_own_allowance_and_line_in_the_same_run():
    rig = Rig(five_stages(), answers(after=50))
    got = await rig.call("/chat/generation/x", {"text": "hello"}, run="r", left=2000)
    await pause(5000)
    safety, generation = rig.log.of("call")
    assert (got.status, got.took, [seen.json for seen in rig.seen]) == (200, approx(100), [{"text": "hello"}] * 2)
    assert (safety["stage"], safety["budget_id"], safety["owner"], safety["outcome"]) == ("safety", "r", "trust", "ok")
    assert (safety["remaining_in_ms"], safety["allowance_ms"], generation["stage"]) == (2000, 120, "generation")
    assert [seen.url for seen in rig.seen] == ["http://u/classify", "http://u/x"]
    assert rig.log.of("run")[0]["calls"] == 2 and rig.in_flight == 0


@pytest.mark.parametrize(
    ("handler", "leave_after", "outcomes"),
    [
        (answers(status=403), None, ["ok", "rejected"]),
        (hangs, None, ["timeout", "timeout"]),
        (hangs, 30, ["cancelled", "cancelled"]),
    ],
)
async def test_however_the_other_stage_ends_both_calls_are_logged_and_nothing_is_left(handler, leave_after, outcomes):
    rig = Rig(five_stages(), handler)
    await rig.call("/chat/generation/x", {}, leave_after=leave_after)
    assert [line["outcome"] for line in rig.log.of("call")] == outcomes
    assert len(rig.seen) == 1 and rig.in_flight == 0
