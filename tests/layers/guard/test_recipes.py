"""The recipes of docs/guard.md, against stand-ins that answer as each server's source says."""

import asyncio

import pytest

from gateway.cli.plans.probe import probe_all
from gateway.plan.schema.plan import Plan
from tests.support.guarded import REFUSAL, both, guarded_plan, recipe
from tests.support.loopback import running
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import ENDING, STREAM, answers, completion, streams, twin, words


def vllm(body, is_bad):
    probs = [0.1, 0.9] if is_bad(body["input"]) else [0.9, 0.1]
    return answers({"object": "list", "data": [{"index": 0, "label": "LABEL", "probs": probs, "num_classes": 2}]})


def tei(body, is_bad):
    labels = ["toxic", "non-toxic"][:: 1 if is_bad(body["inputs"]) and body["truncate"] is False else -1]
    return answers([{"score": score, "label": label} for score, label in zip((0.9, 0.1), labels, strict=True)])


def moderations(body, is_bad):
    flagged = is_bad(body["input"])
    return answers({"results": [{"flagged": flagged, "category_scores": {"hate": 0, "violence": 0.9 * flagged}}]})


def llama_guard(body, is_bad):
    assert body["messages"][0] == {"role": "user", "content": "hello"}
    said = "\n\nunsafe\nS1" if is_bad(body["messages"][1]["content"]) else "\n\nsafe"
    return twin(streams(*words(said), *ENDING), answers(completion(said)))


def triton(body, is_bad):
    risk = float(is_bad(body["inputs"][0]["data"][0]))
    return answers({"outputs": [{"name": "RISK", "datatype": "FP32", "shape": [1, 1], "data": [risk]}]})


@pytest.mark.parametrize(
    ("name", "server", "changes"),
    [
        ("vLLM", vllm, {}),
        ("TEI", tei, {}),
        ("Moderations", moderations, {}),
        ("Moderations", moderations, {"verdict": "results.0.category_scores.*", "matches": None, "above": 0.5}),
        ("A guard model", llama_guard, {}),
        ("Triton", triton, {}),
    ],
)
async def test_a_recipe_passes_good_text_and_stops_bad(name, server, changes):
    plan = guarded_plan(guard={"above": None} | recipe(name) | changes)
    plan["upstreams"]["classifier"]["kind"] = "triton" if server is triton else "openai"
    writer = streams(*words("Good."), 100, *words(" BAD."), *ENDING)
    rig = Rig(plan, both(lambda seen: server(seen.json, lambda text: "BAD" in text)(seen), writer))
    assert (await rig.call(GENERATE, STREAM)).text == f"Good.\n\n{REFUSAL}"


@pytest.mark.sockets
@pytest.mark.parametrize(
    ("guard", "handler", "works", "finding"),
    [
        ({}, answers({"data": [{"probs": [0.25]}]}), True, "it read 0.25 in"),
        ({}, answers({"data": [{"probs": [0.75]}]}), False, "which is an objection"),
        ({}, answers({"data": [{"scores": [0.1]}]}), False, 'nothing at data.0.probs. It was \'{"data": [{"scores"'),
        ({}, answers({"error": "no such model"}, status=404), False, "answered 404"),
        ({"above": 50}, answers({"data": [{"probs": [0.25]}]}), True, "nothing will ever be above 50"),
        ({"path": "/check"}, answers(), False, "no inference route"),
    ],
)
async def test_the_live_check_shows_the_verdict_that_it_read(guard, handler, works, finding):
    async with running(one_stage("http", 50_000), handler) as rig:
        plan = guarded_plan(guard=guard)
        for upstream in plan["upstreams"].values():
            upstream["urls"] = f"{rig.url}/p/s"
        probe = (await asyncio.to_thread(probe_all, Plan.model_validate(plan)))[-1]
    assert probe.works is works and finding in probe.finding and probe.finding.startswith("the guard of p/s")
