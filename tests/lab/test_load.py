"""Scenarios, arrivals, and whole loads through a real gateway on loopback."""

import json
import math
import time
from itertools import pairwise
from random import Random
from statistics import mean, stdev

import pytest
from pytest import approx

from gateway.analysis.calls import logged
from gateway.analysis.runs import LoggedRun
from gateway.lab.load import results, scenario
from gateway.lab.load.arrivals import Shape, Spike, offsets_s
from gateway.lab.load.bodies import Bodies
from gateway.lab.load.driver import Driver
from gateway.lab.load.script import Scripts, Step
from gateway.plan.problems import PlanError
from gateway.plan.schema.plan import Plan
from tests.support.logs import call
from tests.support.loopback import running
from tests.support.rig import five_stages, one_stage
from tests.support.upstreams import STREAM, Llm, answers, breaks, chunk, streams

CHAT = Plan.model_validate(five_stages())
STEP = {"interrupted": False, "all_refused": False, "unmeasured_targets": []}
ASKS = {"path": "/v1/chat/completions", "json": STREAM | {"max_tokens": "{{answer_tokens}}"}}


@pytest.fixture
def read(tmp_path):
    def read(contents, plan=CHAT):
        (path := tmp_path / "scenario.yaml").write_text(contents if isinstance(contents, str) else json.dumps(contents))
        return scenario.read(path, plan)[1]

    return read


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_have_the_rate_and_the_variation_that_vllm_gives_them(burstiness):
    gaps = [later - earlier for earlier, later in pairwise(offsets_s(Shape(50, 400, burstiness), Random(1)))]
    assert (mean(gaps), stdev(gaps) * 50) == (approx(0.02, 0.001), approx(burstiness**-0.5, 0.05, abs=1e-6))


@pytest.mark.parametrize(
    ("shape", "by_ten_seconds"),
    [
        (Shape(10, 30, math.inf, ramp_to=70), [200, 400, 600]),
        (Shape(10, 30, math.inf, spikes=(Spike(10, 5, 3),)), [100, 200, 100]),
    ],
)
def test_ramps_and_spikes(shape, by_ten_seconds):
    offsets = offsets_s(shape, Random(1))
    assert [sum(at <= each < at + 10 for each in offsets) for at in (0, 10, 20)] == approx(by_ten_seconds, abs=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "The scenario is empty"),
        ("stages: {intnet: {path: /x}}", "Did you mean 'intent'"),
        ("stages: {intent: {path: /x, body: {}}}", "Did you mean 'json'"),
        ("stages: {intent: {json: {}}}", "`path` is missing"),
        ("stages: {intent: {path: /x, json: {a: '{{promt}}'}}}", "Did you mean 'prompt'"),
        ("stages: {intent: {path: /x, json: {a: {{prompt}}}}}", "in quotes"),
        ("stages: {intent: {path: /x, json: {}, file: f}}", "Keep one"),
        ("stages: {intent: {path: /x}}\nmix: [{prompt_tokens: many}]", ":2: `prompt_tokens` is not a size"),
        ("pipeline: other\nstages: {intent: {path: /x}}", "no pipeline 'other'"),
        ("stages: {intent: {path: 'http://a/x'}}", "is a whole URL"),
        ("stages: {intent: {path: /chat/intent/v2/x}}", "Write /v2/x"),
        ("stages: {intent: {path: /x, json: {a: '{{ prompt-text }}'}}}", "'prompt-text' is not known"),
        ("stages: {intent: {path: /x, json: {a: '{{prompt:500}}'}}}", "takes no number"),
        ("stages: {intent: {path: /x, samples: [{a: '{{prompt}}'}]}}", "sent as they are"),
        ("stages: {intent: {path: /x, samples: []}}", "at least one body"),
        ("stages: {intent: {path: /x, think_ms: 0}}\nmix: [{weight: 0}]", "Every weight is 0"),
        (json.dumps(five_stages()), "Give the plan first"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(read, text, words):
    with pytest.raises(PlanError, match=words):
        read(text)


def test_a_run_follows_the_plans_order_around_the_stages_that_are_left_out(read):
    plan = five_stages()
    plan["pipelines"]["chat"]["stages"][4]["after"] = ["generation"]
    stages = {"extraction": {"path": "/"}, "safety": {"path": "/"}, "intent": {"path": "/", "calls": 2}}
    asked = read({"stages": stages, "mix": [{"prompt_tokens": "10-20", "priority": "low"}]})
    steps = Scripts(Plan.model_validate(plan).pipelines["chat"], asked).drawn(Random(1)).steps
    assert [step[:2] for step in steps] == [("intent", ()), ("intent", (0,)), ("safety", (1,)), ("extraction", (1,))]
    assert 10 <= steps[0].prompt_tokens <= 20 and steps[0].priority == "low"


def test_a_replay_keeps_the_order_the_pauses_and_the_sizes(read):
    asked = read({"stages": {"intent": {"path": "/"}, "generation": {"path": "/", "json": {"text": "{{prompt}}"}}}})
    lines = [call("intent", 0, 10, since_ms=200), call("intent", 2, 30), call("other", 35, 5)]
    lines.append(call("generation", 50, 500, request_bytes=5000, tokens=77, priority="low"))
    script = Scripts(CHAT.pipelines["chat"], asked).replaying(LoggedRun(list(map(logged, lines))), Random(1))
    assert [(step.after, round(step.think_ms)) for step in script.steps] == [((), 0), ((), 2), ((0, 1), 18)]
    assert (script.spent_ms, script.steps[2].answer_tokens, script.steps[2].priority) == (200, 77, "low")
    assert len(Bodies(asked, None).of(script.steps[2], "r", "", Random(1)).body) == approx(5000, 0.05)


def test_a_template_is_filled_with_typed_values_and_real_requests_are_chosen_by_size(read, tmp_path):
    template = {"n": "{{answer_tokens}}", "v": "{{vector:3}}", "text": "{{run}} said {{answer}}", "p": "{{prompt}}"}
    asked, step = read({"stages": {"intent": {"path": "/", "json": template}}}), Step("intent", (), 0, 7, 9)
    body = json.loads(Bodies(asked, None).of(step, "r", "{{run}}", Random(1)).body)
    assert (body["n"], len(body["v"]), body["text"], len(body["p"].split())) == (9, 3, "r said {{run}}", 7)
    lines = [json.dumps({"stage": "intent", "json": "x" * size, "path": f"/{size}"}) for size in (10, 1000, 100)]
    (real := tmp_path / "real.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert Bodies(asked, real).of(step._replace(request_bytes=150), "r", "", Random(1)).path == "/100"
    real.write_text(lines[0] + "\n{oops\n")
    with pytest.raises(PlanError, match=r"real\.jsonl:2: This line is not JSON"):
        Bodies(asked, real)


async def loaded(read, plan, handler, request=ASKS, *, direct=False, runs=3):
    async with running(plan, handler) as rig:
        plan, saved = Plan.model_validate_json(rig.text_of(plan)), []
        asked = read({"stages": {"s": request}, "mix": [{"answer_tokens": 400}]}, plan)
        driver = Driver(plan, "p", asked, Bodies(asked, None), None if direct else rig.url, 1)
        driver.on_answer, script = saved.append, Scripts(plan.pipelines["p"], asked).drawn(Random(1))
        figures = results.figures("p", plan.pipelines["p"], await driver.drive([(0, script)] * runs, 1))
    return figures, saved, rig


@pytest.mark.sockets
@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(
    ("stage", "llm", "result"),
    [
        ({"budget_ms": 30_000}, Llm(ttft=1, per_token=0), "whole"),
        ({"budget_ms": 30_000, "tokens": {"ms_per_token": 3000}}, Llm(ttft=1, per_token=0), "shortened"),
        ({"budget_ms": 2000}, Llm(ttft=1, per_token=100), "shortened"),
        ({"budget_ms": 30_000, "fallback": [{"static": {"text": "Sorry."}}]}, breaks, "failed"),
        ({"budget_ms": 30_000}, answers({"error": {"message": "No such model."}}, status=404), "failed"),
    ],
)
async def test_it_judges_each_answer_as_the_gateway_does(read, stage, llm, result, is_streamed):
    request = ASKS | {"json": ASKS["json"] | {"stream": is_streamed}}
    figures, saved, rig = await loaded(read, one_stage("openai", **stage), llm, request, runs=1)
    assert figures[result] == 1 and figures["on_time"] == (
        result != "failed" and figures["p50_ms"] <= stage["budget_ms"]
    )
    assert rig.log.of("run")[0]["result"] == result and figures["tokens"] == rig.log.of("call")[0].get("tokens", 0)
    assert saved[0]["answer"].startswith((" w0", "An apology", "No such model."))
    assert (figures["first_token_p50_ms"] is not None) == (is_streamed and result != "failed")


@pytest.mark.sockets
async def test_a_stream_that_breaks_has_failed(read):
    figures, *_ = await loaded(read, one_stage("openai", 30_000), streams(chunk({"content": "a"}), then=breaks))
    assert (figures["failed"], figures["problems"][0]["calls"], figures["missed_targets"]) == (3, 3, ["on_time"])


@pytest.mark.sockets
@pytest.mark.parametrize("direct", [True, False])
async def test_it_has_the_plans_key_and_directly_its_credentials_and_model(read, direct):
    plan = one_stage("openai", 30_000, upstream={"headers": {"Authorization": "secret"}}, model="other")
    figures, _, rig = await loaded(read, plan | {"auth": {"keys": "k"}}, Llm(length=2), direct=direct)
    assert {(peer.header("authorization"), peer.header("x-gateway-key"), peer.json["model"]) for peer in rig.seen} == {
        ("secret", None, "other")
    }
    assert (figures["whole"], len(rig.log.of("call"))) == (3, 0 if direct else 3)


@pytest.mark.sockets
async def test_when_it_cannot_keep_up_it_says_so_and_the_wait_is_in_the_times(read):
    def stalling(peer):  # on the loop that the load shares
        time.sleep(0.3)
        return answers()(peer)

    figures, *_ = await loaded(read, one_stage("http", 10_000), stalling, {"path": "/x"})
    assert not figures["kept_up"] and figures["p99_ms"] >= 900


@pytest.mark.parametrize(("start", "true_capacity"), [(4, 37), (100, 0.7), (4, 0)])
async def test_the_search_finds_the_highest_rate_that_meets_the_targets(start, true_capacity):
    async def try_rate(rate):
        return STEP | {"kept_up": True, "missed_targets": ["p95_ms"] * (rate > true_capacity)}

    found = await results.find_capacity(try_rate, start)
    assert true_capacity / 1.1 <= (found["capacity_per_s"] or 0) <= true_capacity and len(found["steps"]) <= 12


async def test_the_search_stops_where_it_cannot_keep_up_itself():
    async def try_rate(rate):
        return STEP | {"kept_up": rate < 20, "missed_targets": []}

    found = await results.find_capacity(try_rate, 4)
    assert (found["capacity_per_s"], found["missed_at_per_s"]) == (16, None)


@pytest.mark.parametrize("doubt", [{"all_refused": True}, {"unmeasured_targets": ["first_token_p95_ms"]}])
async def test_the_search_judges_no_rate_by_a_scenario_that_cannot_show_it(doubt):
    async def try_rate(rate):
        return STEP | {"kept_up": True, "missed_targets": []} | doubt

    found = await results.find_capacity(try_rate, 4)
    assert (found["capacity_per_s"], len(found["steps"])) == (None, 1)


def test_a_count_of_runs_holds_with_a_spike():
    offsets = offsets_s(Shape(5, 30, math.inf, spikes=(Spike(0, 1, 3),)), Random(1), runs=20)
    assert (len(offsets), sum(each < 0.99 for each in offsets), offsets[-1]) == (20, 15, approx(1.8, abs=0.01))


@pytest.mark.parametrize(("logged_too", "asks_for"), [({"token_limit": 300}, 300), ({}, 154)])
def test_a_replay_does_not_take_a_cut_answer_for_a_short_one(read, logged_too, asks_for):
    run = LoggedRun([logged(call("generation", 0, 500, tokens=77, outcome="partial", **logged_too))])
    script = Scripts(CHAT.pipelines["chat"], read({"stages": {"generation": ASKS}})).replaying(run, Random(1))
    assert script.steps[0].answer_tokens == asks_for


def test_samples_may_be_lines_that_were_written_for_a_replay(read):
    lines = [{"stage": stage, "json": [stage]} for stage in ("safety", "intent")]
    asked = read({"stages": {"intent": {"path": "/", "samples": lines}}})
    assert Bodies(asked, None).of(Step("intent", (), 0, 7, 9), "r", "", Random(1)).body == b'["intent"]'


@pytest.mark.sockets
async def test_an_observed_log_has_what_a_replay_needs_and_paths_are_filled(read):
    request = ASKS | {
        "path": ASKS["path"] + "?q={{prompt}}",
        "headers": {"X-Budget-Priority": "low", "X-Run": "{{run}}"},
    }
    _, saved, rig = await loaded(read, one_stage("openai", 30_000, mode="observe"), Llm(length=2), request, runs=1)
    (line,), (peer,) = rig.log.of("call"), rig.seen
    assert (line["priority"], line["token_limit"], saved[0]["json"]["max_tokens"]) == ("low", 400, 400)
    assert peer.header("x-run") == line["budget_id"] and peer.target.count("%20") == 99
