"""Run with -s for the figures."""

import numpy
import pytest

from gateway.analysis.release_gate import against_baseline, against_targets, overall
from gateway.analysis.summary import PipelineSummary, StageSummary, Summary
from gateway.plan.schema.plan import Plan
from gateway.runs.result import Result
from tests.support import logs


def measured(rng, median_ms=500, sigma=0.25, runs=2000):
    """A run's time, and five stages that have not changed, each a chance of a false alarm."""
    pipeline = PipelineSummary(budget_ms=3000, on_time=runs)
    pipeline.results[Result.WHOLE], pipeline.stages = runs, {name: StageSummary() for name in "abcde"}
    pipeline.elapsed._values.extend(median_ms * rng.lognormal(0, sigma, runs))
    for stage in pipeline.stages.values():
        stage.elapsed._values.extend(500 * rng.lognormal(0, 0.25, runs))
    summary = Summary()
    summary.pipelines["chat"] = pipeline
    return summary


@pytest.mark.parametrize(
    ("change", "now", "least", "most"),
    [
        ("none", {}, 0, 2),
        ("all 10% slower", {"median_ms": 550}, 190, 200),
        (
            "p95 10% worse and the median 5% better",
            {"median_ms": 475, "sigma": 0.25 + numpy.log(1.1 / 0.95) / 1.645},
            190,
            200,
        ),
        ("all 20% faster", {"median_ms": 400}, 0, 2),
    ],
)
def test_false_alarms_and_catches_in_200_trials(change, now, least, most):
    trials = (numpy.random.default_rng(seed) for seed in range(200))
    alarms = sum(overall(against_baseline(measured(rng, **now), measured(rng), 0.05)) == "failed" for rng in trials)
    print(f"\n{change}: {alarms} alarms")
    assert least <= alarms <= most


def test_a_certain_but_small_change_is_not_material():
    rng = numpy.random.default_rng(1)
    now, before = measured(rng, 515, runs=40_000), measured(rng, runs=40_000)
    assert [overall(against_baseline(now, before, material)) for material in (0.05, 0.01)] == ["passed", "failed"]


@pytest.mark.parametrize(("median_ms", "verdict"), [(500, "too_few"), (1000, "failed")])
def test_few_samples_can_fail_but_never_pass(median_ms, verdict):
    rng = numpy.random.default_rng(1)
    assert overall(against_baseline(measured(rng, median_ms, runs=100), measured(rng), 0.05)) == verdict


def test_a_release_that_is_faster_because_it_cuts_more_fails():
    def cut(rng):
        return (300, {"outcome": "partial"}) if rng.random() < 0.05 else 300

    now, before = (logs.summary(logs.runs(1000, answer=draw)) for draw in (cut, lambda _: 500))
    assert {check.figure for check in against_baseline(now, before, 0.05) if check.verdict == "failed"} == {"whole"}


def test_a_pipeline_that_has_gone_from_the_log_is_no_pass():
    assert overall(against_baseline(Summary(), logs.summary(logs.runs(1000, answer=lambda _: 5)), 0.05)) == "too_few"


@pytest.mark.parametrize(
    ("runs", "of_pipeline", "of_stage", "verdict"),
    [
        (600, {"p99_ms": 400, "first_token_p95_ms": 150}, {"p50_ms": 300, "first_token_p99_ms": 50}, "passed"),
        (600, {"p50_ms": 399}, {}, "failed"),
        (600, {"first_token_p95_ms": 149}, {}, "failed"),
        (600, {}, {"first_token_p50_ms": 49}, "failed"),
        (100, {"p99_ms": 400}, {}, "too_few"),
        (10, {"p95_ms": 399}, {}, "failed"),
    ],
)
def test_targets_of_the_pipeline_and_of_a_stage(runs, of_pipeline, of_stage, verdict):
    stages = [{"name": "search", "upstream": "u"}, {"name": "answer", "upstream": "u", "targets": of_stage}]
    plan = Plan.model_validate({"pipelines": {"chat": {"budget_ms": 1000, "targets": of_pipeline, "stages": stages}}})
    summary = logs.summary(logs.runs(runs, search=lambda _: 100, answer=lambda _: (300, {"first_token_ms": 50})))
    assert overall(against_targets(summary, plan)) == verdict


def unlinked(lines):
    return (line | {"linked": False} for line in lines)


def test_quick_errors_are_no_gain_even_with_no_runs():
    failing = (1, {"outcome": "error", "status": 502})
    now, before = (logs.summary(unlinked(logs.runs(600, answer=lambda _, t=t: t))) for t in (failing, 500))
    assert overall(against_baseline(now, before, 0.05)) == "failed"


@pytest.mark.parametrize(
    "answer", [(1, {"status": 404}), (500, {"outcome": "cancelled", "status": 499}), (2000, {"remaining_in_ms": 3000})]
)
def test_runs_with_no_answer_or_on_a_larger_budget_do_not_meet_the_targets(answer):
    plan = Plan.model_validate({"pipelines": {"chat": {"budget_ms": 1000, "stages": [{"name": "answer"}]}}})
    assert overall(against_targets(logs.summary(logs.runs(600, answer=lambda _: answer)), plan)) == "failed"


@pytest.mark.parametrize(
    "stages", [{"a": lambda _: 100}, {"a": lambda _: 100, "b": lambda rng: 50 + 800 * (rng.random() < 0.014)}]
)
def test_a_stage_that_has_gone_or_a_tail_that_looks_far_worse_is_no_pass(stages):
    before = logs.summary(logs.runs(600, a=lambda _: 100, b=lambda _: 50))
    assert overall(against_baseline(logs.summary(logs.runs(600, **stages)), before, 0.05)) != "passed"
