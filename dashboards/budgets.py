"""Budgets: is the pipeline on time, and which stage is eating its budget?"""

from grafana_foundation_sdk.builders.dashboard import DashboardLink
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.board import address_of, board
from dashboards.panels import BUDGET_USE, COUNT, PER_SECOND, SECONDS, SHARE, Levels, Panel, Query, bars, graph, tile
from dashboards.promql import LATELY, PERCENTILES, PIPELINE, STAGES, STEP, quantile, rate, ratio

_RUN_TIME = "gateway_pipeline_duration_seconds"
_USE = "gateway_stage_budget_utilization_ratio"
_BUDGET = f"max(gateway_pipeline_budget_seconds{{{PIPELINE}}})"
_ON_TIME_TARGET = f"max(gateway_pipeline_on_time_target_ratio{{{PIPELINE}}})"
_RESULTS = {"whole": "green", "shortened": "yellow", "failed": "red"}
_NO_RUNS = "No linked runs"
_STAGE_DASHBOARD = address_of("gateway-stage") + "&var-stage=${__field.labels.stage}&${__url_time_range}"


def dashboard() -> Dashboard:
    rows = {
        "The last five minutes": [*_tiles(), _use_now("p50"), _use_now("p95")],
        "Stages": [_use("p50"), _use("p95"), _where_the_time_goes(), _degraded()],
        "End to end": [_end_to_end(), _on_time(), _results(), _linked()],
        "Tenants": _tenants(),
        "The gateways": [_plans(), _store()],
    }
    about = "Whether a pipeline is on time, and which stage is eating its budget."
    return board("gateway-budgets", about, rows)


def _missed(over: str) -> str:
    return ratio(*(rate(f"gateway_{name}_total", PIPELINE, over=over) for name in ("runs_missed", "runs")))


def _share_of_runs(result: str, over: str) -> str:
    part = rate("gateway_runs_total", f'{PIPELINE}, result="{result}"', over=over)
    return ratio(part, rate("gateway_runs_total", PIPELINE, over=over))


def _linked_share(by: str, over: str) -> str:
    calls = rate("gateway_stage_duration_seconds_count", STAGES, by, over)
    return ratio(rate("gateway_linked_calls_total", STAGES, by, over), calls)


def _target(percentile: str) -> str:
    return f'max(gateway_pipeline_target_seconds{{{PIPELINE}, percentile="{percentile}"}})'


def _tenants() -> list[Panel]:
    def share(of_runs: str, of_calls: str) -> list[Query]:
        shares = (
            ratio(rate(metric, f"{PIPELINE}, {selector}", "tenant"), rate(metric, PIPELINE, "tenant"))
            for metric, selector in (("gateway_tenant_runs_total", of_runs), ("gateway_tenant_answers_total", of_calls))
        )
        return [Query(" or ".join(shares), "{{tenant}}")]

    about = (
        " Of its calls, for a tenant with no linked runs. A tenant is a named key, or else the pipeline. "
        "Those that a header names are all (other) here, and apart on the live page."
    )
    on_time, whole = share('answered_on_time="true"', 'result!="failed"'), share(*['result="whole"'] * 2)
    return [
        graph("On time by tenant", f"The share of a tenant's runs that were answered on time.{about}", SHARE, on_time),
        graph("Whole by tenant", f"The share of a tenant's runs that came whole.{about}", SHARE, whole),
    ]


def _tiles() -> list[Panel]:
    times = {name: quantile(share, _RUN_TIME, PIPELINE, over=LATELY) for name, share in PERCENTILES.items()}
    of_target = [
        Query(f'label_replace({time} / ({_target(name)} or {_BUDGET}), "percentile", "{name}", "", "")', name)
        for name, time in times.items()
    ]
    return [
        tile(
            "Answered on time",
            "Runs that ended within the budget and lost no answer to a timeout, a refusal, an error or an apology. "
            "The colour changes at 99% and 95%; the plan's own target stands beside it.",
            SHARE,
            [Query(f"1 - {_missed(LATELY)}", "on time"), Query(_ON_TIME_TARGET, "target", "text")],
            Levels("red", ((0.95, "yellow"), (0.99, "green"))),
            width=5,
            empty=_NO_RUNS,
        ).decimals(1),
        tile(
            "End to end",
            "From a run's start to its last answer, the application's own time included. Estimated from buckets.",
            SECONDS,
            [Query(time, name) for name, time in times.items()],
            Levels("text"),
            width=6,
            empty=_NO_RUNS,
        ),
        bars(
            "Against the targets",
            "Each percentile over the plan's target for it, or over the pipeline's budget if it has none.",
            of_target,
            Levels("green", ((0.9, "yellow"), (1, "red"))),
            label="percentile",
            width=5,
            height=5,
            empty=_NO_RUNS,
        ),
        tile(
            "Answers",
            "A gateway that cut everything would always be on time, so read this beside the share on time.",
            SHARE,
            [Query(_share_of_runs(result, LATELY), result, colour) for result, colour in _RESULTS.items()],
            Levels("text"),
            width=5,
            empty=_NO_RUNS,
        ).decimals(1),
        tile(
            "Linked calls",
            "Calls that carry a run's id. Only they make runs, so the end-to-end figures cover only this share.",
            SHARE,
            [Query(_linked_share("", LATELY), "linked")],
            Levels("yellow", ((0.75, "green"),)),
            width=3,
            empty="No calls",
        ).decimals(0),
    ]


def _about_use(name: str) -> str:
    left_out = " Generation that borrows is left out, since its long answers are meant to take all of it."
    return f"The {name} of a call's time over its stage's budget and what it could borrow." + left_out * (name != "p50")


def _judged_use(name: str, over: str) -> str:
    use = quantile(PERCENTILES[name], _USE, STAGES, "stage", over)
    return use if name == "p50" else f"{use} unless on (stage) gateway_stage_fills_allowance{{{PIPELINE}}}"


def _use_now(name: str) -> Panel:
    return bars(
        f"Budget use per stage, {name}",
        f"{_about_use(name)} Healthy up to 40%, at risk from 85%. Click a bar to see why.",
        [Query(_judged_use(name, LATELY), "{{stage}}")],
        BUDGET_USE,
        label="stage",
        width=12,
        height=8,
        empty="No calls",
    ).data_links([DashboardLink("Open this stage").url(_STAGE_DASHBOARD)])


def _use(name: str) -> Panel:
    about = f"{_about_use(name)} The lines are at 40% and 85%."
    query = Query(_judged_use(name, STEP), "{{stage}}", has_exemplars=name == "p95")
    return graph(f"Budget use over time, {name}", about, SHARE, [query], BUDGET_USE).axis_soft_max(1)


def _where_the_time_goes() -> Panel:
    runs = rate("gateway_runs_total", PIPELINE)
    return graph(
        "Where the time goes",
        "The mean run, split by what it was waiting for. Calls that overlap count once, for the one that ended "
        "last. The application's part is the time with no call under way.",
        SECONDS,
        [
            Query(
                f"{rate('gateway_run_stage_seconds_total', STAGES, 'stage')} / on () group_left () ({runs} > 0)",
                "{{stage}}",
            ),
            Query(ratio(rate("gateway_run_application_seconds_total", PIPELINE), runs), "the application", "gray"),
            Query(_BUDGET, "budget", "red", is_limit=True),
        ],
        stacked=True,
        empty=_NO_RUNS,
    )


def _degraded() -> Panel:
    part = rate("gateway_answers_total", f'{STAGES}, result!="whole"', "stage")
    return graph(
        "Degraded answers per stage",
        "The share of a stage's answers that were shortened, replaced by a fallback, lost or a 4xx. A stage that keeps "
        "its budget only this way shows here.",
        SHARE,
        [Query(ratio(part, rate("gateway_answers_total", STAGES, "stage")), "{{stage}}")],
        Levels("green", ((0.05, "yellow"), (0.25, "red"))),
    ).axis_soft_max(0.1)


def _end_to_end() -> Panel:
    times = [
        Query(quantile(share, _RUN_TIME, PIPELINE), name, colour, has_exemplars=name == "p99")
        for (name, share), colour in zip(PERCENTILES.items(), ("green", "orange", "purple"), strict=True)
    ]
    targets = [Query(_target(time.legend), f"{time.legend} target", time.colour, is_limit=True) for time in times]
    about = "A run's time, with the plan's targets and budget as dashed lines. With traces on, a dot opens one."
    queries = [*times, *targets, Query(_BUDGET, "budget", "red", is_limit=True)]
    return graph("End to end against the targets", about, SECONDS, queries, empty=_NO_RUNS)


def _on_time() -> Panel:
    queries = [
        Query(_missed(STEP), "missed", "red"),
        Query(f"1 - {_ON_TIME_TARGET}", "the most that the target allows", "text", is_limit=True),
    ]
    about = "Runs that were late, or that lost an answer. The burn-rate alerts compare this with the dashed line."
    return graph("Runs not answered on time", about, SHARE, queries, empty=_NO_RUNS).axis_soft_max(0.05)


def _results() -> Panel:
    queries = [
        Query(rate("gateway_runs_total", f'{PIPELINE}, result="{result}"'), result, colour)
        for result, colour in _RESULTS.items()
    ]
    about = "Runs a second. One shortened or replaced answer shortens its run; an error or a caller leaving fails it."
    return graph("Whole, shortened and failed runs", about, PER_SECOND, queries, stacked=True, empty=_NO_RUNS)


def _linked() -> Panel:
    about = "An unlinked call gets exactly its budget_ms, so it cannot use what earlier stages saved."
    return graph(
        "Calls linked to a run", about, SHARE, [Query(_linked_share("stage", STEP), "{{stage}}")]
    ).axis_soft_max(1)


def _plans() -> Panel:
    queries = [
        Query("count(gateway_plan_broken)", "running", "green"),
        Query("sum(gateway_plan_broken)", "refusing an edited plan", "red"),
        Query(f"sum(changes(gateway_plan_applied_timestamp_seconds[{STEP}]) > bool 0)", "applying one", "blue"),
    ]
    about = "Gateways of all pipelines. One that refuses an edit keeps its last good plan, and its /status says why."
    return graph("Gateways and their plans", about, COUNT, queries)


def _store() -> Panel:
    queries = [
        Query("sum(gateway_store_up)", "using it", "green"),
        Query("sum(1 - gateway_store_up)", "going on alone", "red"),
        Query("max(gateway_store_gateways)", "among which limits are split", "text", is_limit=True),
    ]
    about = "While the store is slow or gone, each gateway keeps its last share of each limit, and its own runs."
    return graph("Gateways and the store", about, COUNT, queries, empty="No store")
