"""Each alert, firing and quiet, under `promtool test rules`. Series have one sample a minute."""

import json
from typing import NamedTuple

import pytest
import yaml

from tests.real.programs import ROOT, TOOLS, output_of

RULE_FILES = [ROOT / "deploy/prometheus" / name for name in ("recording-rules.yml", "alerts.yml")]
GROUPS = [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}

STAGE = {"pipeline": "chat", "stage": "safety"}
OWNED = STAGE | {"owner": "trust"}
PIPELINE = {"pipeline": "chat"}
GATEWAY = {"job": "pods", "instance": "a:8701"}
VLLM = {"job": "vllm", "instance": "v:8000", "model_name": "m"}
BROKEN = "The gateway at a:8701 refuses its edited plan, and could not start with it."
FULL = "The gateway at a:8701 has all the connections that it may, and refuses more."
ALONE = "The gateway at a:8701 finds its store slow or gone, and goes on alone."
WEEK = 7 * 24 * 60


def series(name, labels, values):
    selector = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return [{"series": f"{name}{{{selector}}}", "values": values}]


def gauge(name, labels, value):
    return series(name, labels, f"{value}+0x600")


def counter(name, labels, *phases):
    """Each phase is a number of minutes and the increase in each."""
    total, values = 0, ["0"]
    for minutes, step in phases:
        values.append(f"{total + step}+{step}x{minutes - 1}")
        total += minutes * step
    return series(name, labels, " ".join(values))


def histogram(name, labels, at_most):
    """`at_most` gives, for each edge, the observations a minute that are within it."""
    return [
        each for edge, step in at_most.items() for each in counter(f"{name}_bucket", labels | {"le": edge}, (60, step))
    ]


def stage(calls=100):
    owner = gauge("gateway_stage_info", OWNED, 1)
    return owner + counter("gateway_stage_duration_seconds_count", STAGE, (600, calls))


def budget_use(healthy, below_85, calls=100):
    shares = {"0.4": healthy, "0.85": below_85, "1.0": 1, "+Inf": 1}
    edges = {edge: share * calls for edge, share in shares.items()}
    return stage(calls) + histogram("gateway_stage_budget_utilization_ratio", STAGE, edges)


def breaker(is_open, trips):
    labels = STAGE | {"upstream": "u"}
    return (
        stage() + series("gateway_breaker_open", labels, is_open) + series("gateway_breaker_trips_total", labels, trips)
    )


def degraded(before, since, result="shortened"):
    phases = {result: (before, since), "whole": (100 - before, 100 - since)}
    return stage() + [
        each
        for result, (first, then) in phases.items()
        for each in counter("gateway_answers_total", STAGE | {"result": result}, (90, first), (60, then))
    ]


def drift(last_week_s, now_s):
    def two_spells(first, then):
        return f"0+{first}x180 _x{WEEK - 181} {first * 180}+{then}x180"

    return [
        *series("gateway_stage_info", OWNED, f"_x{WEEK} 1+0x180"),
        *series("gateway_stage_duration_seconds_count", STAGE, two_spells(100, 100)),
        *series("gateway_stage_duration_seconds_sum", STAGE, two_spells(100 * last_week_s, 100 * now_s)),
    ]


def runs(*missed, target=0.99, total=100):
    return [
        *gauge("gateway_pipeline_on_time_target_ratio", PIPELINE, target),
        *counter("gateway_runs_total", PIPELINE, (600, total)),
        *counter("gateway_runs_missed_total", PIPELINE, *missed),
    ]


def run_times(target_s):
    times = histogram("gateway_pipeline_duration_seconds", PIPELINE, {"1.0": 40, "2.0": 90, "3.0": 100, "+Inf": 100})
    return runs((60, 0)) + times + gauge("gateway_pipeline_target_seconds", PIPELINE | {"percentile": "p95"}, target_s)


def refused(reason):
    return series("gateway_refused_connections_total", GATEWAY | {"reason": reason}, "0+0x5 3+0x20")


def vllm(waiting, cache, **more):
    uses = gauge("gateway_stage_upstream_info", STAGE | {"upstream": "llm"}, 1)
    labels = VLLM | more
    return (
        stage()
        + uses
        + series("vllm:num_requests_waiting", labels, waiting)
        + gauge("vllm:kv_cache_usage_perc", labels, cache)
    )


def scraped(up, seen="1+0x5 stale", labels=GATEWAY):
    return series("up", labels, up) + series("gateway_build_info", labels, seen)


def lag(within_10_ms):
    return histogram("gateway_event_loop_lag_seconds", GATEWAY, {"0.01": within_10_ms, "0.05": 600, "+Inf": 600})


class Case(NamedTuple):
    alert: str
    when: str
    inputs: list
    minute: int
    labels: dict | None = None  # None if it stays quiet
    summary: str = ""


P95, P50 = "chat/safety uses 92.5% of its budget at p95.", "chat/safety uses 87.5% of its budget at p50."
BREAKER = OWNED | {"upstream": "u"}, "The breaker of chat/safety for u is open, or keeps opening."
DEGRADED = "{}% of the answers of chat/safety are shortened, replaced or lost."
BURNING = "{}% of the last {} runs of chat were not answered on time."
QUEUEING = "Requests are queueing in vLLM ({}) while its KV cache is full."
OTHER_OWNER = series("gateway_stage_info", STAGE | {"owner": "other"}, "1+0x3 stale")
FILLS = gauge("gateway_stage_fills_allowance", STAGE, 1)
IDLE = series("gateway_breaker_idle", STAGE | {"upstream": "u"}, "0 0 0 1+0x20")
DOWN, NAMED = "The gateway at a:8701 does not answer.", GATEWAY | {"job": "gateway"}
CASES = [
    Case("StageP95NearBudget", "a tenth is above 85%", budget_use(0.5, 0.9), 20, OWNED, P95),
    Case("StageP95NearBudget", "its owner has changed", budget_use(0.5, 0.9) + OTHER_OWNER, 20, OWNED, P95),
    Case("StageP95NearBudget", "its long answers fill their allowance", budget_use(0.5, 0.9) + FILLS, 20),
    Case("StageP50NearBudget", "most answers fill their allowance", budget_use(0, 0.4) + FILLS, 20, OWNED, P50),
    Case("StageP95NearBudget", "only 4% are", budget_use(0.5, 0.96), 20),
    Case("StageP95NearBudget", "there are too few calls", budget_use(0, 0, calls=2), 20),
    Case("StageP50NearBudget", "most are above 85%", budget_use(0, 0.4), 20, OWNED, P50),
    Case("StageP50NearBudget", "only the tail is", budget_use(0.5, 0.6), 20),
    Case("BreakerOpen", "it stays open", breaker("0 0 1+0x9", "0 0 1+0x9"), 5, *BREAKER),
    Case("BreakerOpen", "it flaps between scrapes", breaker("0+0x20", "0+1x20"), 15, *BREAKER),
    Case("BreakerOpen", "nothing calls it any more", breaker("0 1+0x20", "0 1+0x20") + IDLE, 15),
    Case("BreakerOpen", "it opened once, briefly", breaker("0 0 1 0+0x9", "0 0 1+0x10"), 5),
    Case("DegradedAnswersRising", "2% became 10%", degraded(2, 10), 115, OWNED, DEGRADED.format(10)),
    Case("DegradedAnswersRising", "it has long been 40%", degraded(40, 40), 115, OWNED, DEGRADED.format(40)),
    Case("DegradedAnswersRising", "it has long been 10%", degraded(10, 10), 115),
    Case(
        "DegradedAnswersRising", "10% have long been lost", degraded(10, 10, "failed"), 115, OWNED, DEGRADED.format(10)
    ),
    Case(
        "UpstreamRefusingCalls",
        "most get a 4xx",
        degraded(0, 90, "refused"),
        105,
        OWNED,
        "90% of the calls to chat/safety get a 4xx from its upstream.",
    ),
    Case("UpstreamRefusingCalls", "one caller's do", degraded(0, 30, "refused"), 105),
    Case("DegradedAnswersRising", "1% became 4%", degraded(1, 4), 115),
    Case(
        "StageSlowerThanLastWeek",
        "40 ms became 60",
        drift(0.04, 0.06),
        WEEK + 170,
        OWNED,
        "chat/safety is 50% slower than at this hour last week.",
    ),
    Case("StageSlowerThanLastWeek", "40 ms became 45", drift(0.04, 0.045), WEEK + 170),
    Case("PipelineBurningFast", "a fifth is missed", runs((80, 20)), 70, PIPELINE, BURNING.format(20, "hour's")),
    Case(
        "PipelineBurningFast",
        "the plan's target is strict",
        runs((80, 2), target=0.999),
        70,
        PIPELINE,
        BURNING.format(2, "hour's"),
    ),
    Case("PipelineBurningFast", "the plan's target allows it", runs((80, 20), target=0.9), 70),
    Case("PipelineBurningFast", "only the short window burns", runs((65, 0), (15, 50)), 70),
    Case("PipelineBurningFast", "it is over", runs((60, 50), (20, 0)), 70),
    Case("PipelineBurningFast", "one run at night is missed", runs((1, 1), (20, 0), total=0.2), 4),
    Case("PipelineBurningSlowly", "8% are missed", runs((400, 8)), 380, PIPELINE, BURNING.format(8, "six hours'")),
    Case("PipelineBurningSlowly", "4% are missed", runs((400, 4)), 380),
    Case(
        "PipelineAboveTarget",
        "p95 is 2.5 s",
        run_times(2),
        30,
        PIPELINE | {"percentile": "p95"},
        "The p95 of chat is 2.5s, above its target.",
    ),
    Case("PipelineAboveTarget", "the target is 3 s", run_times(3), 30),
    Case("VllmOutOfKvCache", "the queue grows", vllm("0+1x20", 0.97), 6, VLLM, QUEUEING.format("v:8000")),
    Case(
        "VllmOutOfKvCache",
        "it has an upstream",
        vllm("30+0x20", 0.97, upstream="llm"),
        6,
        OWNED | {"upstream": "llm"},
        QUEUEING.format("llm"),
    ),
    Case("VllmOutOfKvCache", "the cache has room", vllm("0+1x20", 0.5), 6),
    Case("VllmOutOfKvCache", "nothing waits", vllm("0+0x20", 0.97), 6),
    Case("GatewayDown", "it stops answering", scraped("1+0x5 0+0x20"), 15, GATEWAY, DOWN),
    Case("GatewayDown", "it has been down for days", scraped("1+0x5 0+0x3000"), 2900, GATEWAY, DOWN),
    Case("GatewayDown", "it never started", series("up", NAMED, "0+0x20"), 15, NAMED, DOWN),
    Case("GatewayDown", "something else is down", scraped("1+0x20", "1+0x20") + series("up", VLLM, "0+0x20"), 15),
    Case("GatewayMissing", "its pod is gone", scraped("1+0x5 stale"), 15, {}, "Prometheus finds no gateway at all."),
    Case("GatewayMissing", "GatewayDown says so", scraped("1+0x5 0+0x20"), 15),
    Case("GatewayMissing", "it is there", scraped("1+0x20", "1+0x20"), 15),
    Case("GatewayLagging", "2% of timers are late", lag(588), 20, GATEWAY, "Deadlines on a:8701 are 30ms late at p99."),
    Case("GatewayLagging", "0.5% are", lag(597), 20),
    Case("GatewayOutOfConnections", "it refuses some", refused("too_many_connections"), 8, GATEWAY, FULL),
    Case("GatewayOutOfConnections", "that has passed", refused("too_many_connections"), 15),
    Case("GatewayOutOfConnections", "a caller speaks no HTTP", refused("not_http"), 8),
    Case("PlanNotApplied", "it stays broken", series("gateway_plan_broken", GATEWAY, "0 1+0x9"), 5, GATEWAY, BROKEN),
    Case("PlanNotApplied", "it is mended at once", series("gateway_plan_broken", GATEWAY, "0 0 0 1 0 0"), 5),
    Case("StoreUnavailable", "it is gone", series("gateway_store_up", GATEWAY, "1+0x5 0+0x9"), 10, GATEWAY, ALONE),
    Case("StoreUnavailable", "it restarts", series("gateway_store_up", GATEWAY, "1+0x5 0 1+0x9"), 8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}: {case.when}")
def test_an_alert(case, tmp_path):
    link = f"https://docs.example.com/runbook.md#{case.alert.lower()}"
    firing = {
        "exp_labels": (case.labels or {}) | ALERTS[case.alert]["labels"],
        "exp_annotations": {"summary": case.summary, "runbook_url": link},
    }
    check = {
        "eval_time": f"{case.minute}m",
        "alertname": case.alert,
        "exp_alerts": [firing] * (case.labels is not None),
    }
    test = {"interval": "1m", "input_series": case.inputs, "alert_rule_test": [check]}
    test["external_labels"] = {"gateway_docs": "https://docs.example.com"}
    every = "10m" if case.minute > WEEK else "1m"
    suite = {"rule_files": list(map(str, RULE_FILES)), "evaluation_interval": every, "tests": [test]}
    # Left to chance, an alert may come before its recording rule, whose last sample is too old after ten minutes.
    suite["group_eval_order"] = [group["name"] for group in GROUPS]
    (tmp_path / "case.yml").write_text(json.dumps(suite))
    assert "SUCCESS" in output_of(TOOLS / "promtool", "test", "rules", tmp_path / "case.yml")


def test_the_rules_are_valid_and_each_alert_is_shown_both_firing_and_quiet():
    assert output_of(TOOLS / "promtool", "check", "rules", *RULE_FILES).count("SUCCESS") == 2
    shown = {(case.alert, case.labels is None) for case in CASES}
    assert shown == {(alert, is_quiet) for alert in ALERTS for is_quiet in (True, False)}
