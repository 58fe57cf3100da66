"""The demo's plan in front of the demo's own servers and traffic, under virtual time."""

from random import Random
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from gateway.core import now
from gateway.lab.llm import MODEL
from gateway.lab.servers import PLAN_FILE, simulated_servers
from gateway.lab.traffic import STAGES, bursty_arrivals, open_loop
from gateway.plan.loading.load import load
from gateway.telemetry.percentile import percentile
from tests.support.rig import Rig
from tests.support.virtual_time import pause

TENSOR = {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": ["Where is my order?"]}]}
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Where is my order?"}]}


class Demo(NamedTuple):
    rig: Rig
    on_time: float
    whole: float
    unused_when_cut_ms: list[float]


def served_by(apps):
    """A handler that passes each request to the ASGI app that its host names."""

    async def handler(seen):
        url, messages = urlsplit(seen.url), [{"type": "http.request", "body": seen.body}]
        scope = {"type": "http", "method": seen.request.method, "path": url.path, "query_string": b""}

        async def receive():
            return messages.pop() if messages else await pause(3_600_000)

        async def send(message):
            if message["type"] == "http.response.start":
                seen.head.set_result((message["status"], message["headers"]))
            elif message.get("body"):
                seen.write(message["body"])

        await apps[url.hostname](scope | {"headers": seen.request.headers}, receive, send)

    return handler


async def demo(seed, *, is_auto, seconds=60):
    apps = simulated_servers(seed)
    plan = load(PLAN_FILE, {f"{name.upper()}_URL": f"http://{name}" for name in apps}).plan
    if is_auto:
        pipeline, unstated = plan.pipelines["chat"], dict.fromkeys(("budget_ms", "min_ms", "max_ms"))
        stages = [stage.model_copy(update=unstated) for stage in pipeline.stages]
        plan = plan.model_copy(update={"pipelines": {"chat": pipeline.model_copy(update={"stages": stages})}})
    rig = Rig(plan, served_by(apps))

    async def ask(number, due_at):
        requests = {
            "retrieval": ("/collections/docs/points/query", {"query": [number % 40, 1], "limit": 3}),
            "generation": ("/v1/chat/completions", CHAT),
        }
        outcomes, name = {}, f"run-{number}"
        for stage in STAGES:
            path, body = requests.get(stage, (f"/v2/models/{stage}/infer", TENSOR))
            got = await rig.call(f"/chat/{stage}{path}", body, run=name, headers={"x-request-id": name})
            outcomes[stage] = got.outcome
            if got.status != 200 or outcomes.get("generation") == "static":
                return None
        return (left_ms, outcomes) if (left_ms := 3000 - (now() - due_at) * 1000) >= 0 else None

    runs = await open_loop(bursty_arrivals(6, seconds, 0.3, Random(seed)), ask)
    on_time = list(filter(None, runs))
    # An answer that the small model finished is whole too.
    shortened = {line["budget_id"] for line in rig.log.of("call") if line.get("shortened")}
    whole = [
        run
        for number, run in enumerate(runs)
        if run and set(run[1].values()) <= {"ok", "fallback"} and f"run-{number}" not in shortened
    ]
    unused_ms = [left_ms for left_ms, outcomes in on_time if outcomes["generation"] == "partial"]
    return Demo(rig, len(on_time) / len(runs), len(whole) / len(runs), unused_ms)


@pytest.mark.parametrize("seed", [1, 2])
async def test_with_every_stage_on_auto_the_demo_is_within_two_points_of_its_own_plan(seed):
    stated, auto = await demo(seed, is_auto=False), await demo(seed, is_auto=True)
    assert auto.on_time >= max(stated.on_time - 0.02, 0.98) and auto.whole >= stated.whole - 0.02
    assert auto.rig.metric("breaker_trips_total") == 0


async def test_the_demo_wastes_little_of_a_cut_run_and_no_stage_looks_at_risk():
    rig, *_, unused_when_cut_ms = await demo(3, is_auto=False)
    assert median(unused_when_cut_ms) < 0.05 * 3000
    runs_ms = [line["elapsed_ms"] for line in rig.log.of("run")]
    for name, target_ms in rig.stacks.plan.pipelines["chat"].targets.percentiles_ms.items():
        assert percentile(runs_ms, int(name[1:]) / 100) <= target_ms, name
    for stage in STAGES:
        uses = [line["elapsed_ms"] / line["usable_ms"] for line in rig.log.of("call") if line["stage"] == stage]
        assert percentile(uses, 0.5 if rig.metric("stage_fills_allowance", stage=stage) else 0.95) < 0.85, stage
