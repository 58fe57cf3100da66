"""Stage: why is this stage slow, and what is the gateway doing about it?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.board import board
from dashboards.panels import COUNT, PER_SECOND, SECONDS, SHARE, Levels, Panel, Query, graph, heat_map, states
from dashboards.promql import ONE_STAGE, PERCENTILES, STEP, mean, quantile, rate, ratio
from gateway.telemetry.metrics import DURATION_EDGES_S

_DURATION = "gateway_stage_duration_seconds"
_CALLS = rate(f"{_DURATION}_count", ONE_STAGE)
_ITS_UPSTREAMS = f"and on (upstream) gateway_stage_upstream_info{{{ONE_STAGE}}}"
# Grafana draws false bands if an edge comes or goes within the time range, as a budget's does when the plan is edited.
_FIXED_EDGES = "|".join([*(str(float(edge)).replace(".", "[.]") for edge in DURATION_EDGES_S), "[+]Inf"])
_NO_TEXT = "This stage has streamed or generated nothing"


def dashboard() -> Dashboard:
    rows = {
        "Latency": _latency(),
        "Overload": _overload(),
        "Generation": _generation(),
        "Cures": _cures(),
        "Upstreams": _upstreams(),
    }
    about = "Why one stage is slow, and what the gateway is doing about it."
    return board("gateway-stage", about, rows, many_stages=False)


def _percentiles(histogram: str) -> list[Query]:
    return [
        Query(quantile(share, histogram, ONE_STAGE), name, has_exemplars=name == "p99")
        for name, share in PERCENTILES.items()
    ]


def _per_call(counter: str, legend: str, colour: str | None = None) -> Query:
    return Query(ratio(rate(f"gateway_{counter}_total", ONE_STAGE), _CALLS), legend, colour)


def _decided(action: str, legend: str, colour: str | None = None) -> Query:
    return Query(ratio(rate("gateway_decisions_total", f'{ONE_STAGE}, action="{action}"'), _CALLS), legend, colour)


def _latency() -> list[Panel]:
    budget = Query(f"max(gateway_stage_budget_seconds{{{ONE_STAGE}}})", "budget", "red", is_limit=True)
    return [
        heat_map(
            "Latency",
            "Calls by their time. A second band above the main one is stragglers, which hedging cures; a band at "
            "the top is calls that ran out of time.",
            f'sum by (le) (increase({_DURATION}_bucket{{{ONE_STAGE}, le=~"{_FIXED_EDGES}"}}[{STEP}]))',
        ),
        graph(
            "Latency against the budget",
            "The time charged to the stage, with its hedges, retries and fallbacks. Estimated from buckets.",
            SECONDS,
            [*_percentiles(_DURATION), budget],
        ),
        graph(
            "Outcomes",
            "Calls a second by X-Budget-Outcome.",
            PER_SECOND,
            [Query(f"{rate('gateway_calls_total', ONE_STAGE, 'outcome')} > 0", "{{outcome}}")],
            width=8,
            stacked=True,
        ),
        graph(
            "Queue",
            "The wait for a slot or a batch, until being sent or shed. A server's own queue is on Model servers.",
            SECONDS,
            _percentiles("gateway_queue_wait_seconds"),
            width=8,
        ),
        graph(
            "The gateway's own lag",
            "How late timers fire on the worst gateway, and so how late deadlines are. Above 10 ms it lacks CPU.",
            SECONDS,
            [Query(f"max({quantile(0.99, 'gateway_event_loop_lag_seconds', '', 'instance')})", "p99")],
            Levels("green", ((0.01, "red"),)),
            width=8,
        ),
    ]


def _overload() -> list[Panel]:
    its_pools, no_limit = f"and on (pool) gateway_stage_upstream_info{{{ONE_STAGE}}}", "Its upstreams have no limit"
    answered = rate("gateway_priority_calls_total", f'{ONE_STAGE}, result=~"whole|shortened"', "priority")
    return [
        graph(
            "Slots",
            "Who holds the slots of this stage's pools, from every stage that shares them. Abandoned work is what "
            "Triton goes on with after a timeout or a lost hedge. An automatic limit dips now and then to measure.",
            COUNT,
            [
                Query(f"sum by (pool, holder) (gateway_pool_slots_in_use {its_pools})", "{{pool}}: {{holder}}"),
                Query(f"sum by (pool) (gateway_pool_limit {its_pools})", "{{pool}}: limit", "red", is_limit=True),
            ],
            width=8,
            empty=no_limit,
        ),
        graph(
            "Waiting for a slot",
            "Calls in the queues of this stage's pools.",
            COUNT,
            [Query(f"sum by (pool, priority) (gateway_pool_queued {its_pools})", "{{pool}}: {{priority}}")],
            width=8,
            stacked=True,
            empty=no_limit,
        ),
        graph(
            "Answered, by priority",
            "The share of calls that got an answer. In an overload, high priority should stay near 100%.",
            SHARE,
            [Query(ratio(answered, rate("gateway_priority_calls_total", ONE_STAGE, "priority")), "{{priority}}")],
            Levels("red", ((0.99, "green"),)),
            width=8,
            empty=no_limit,
        ).max(1),
        graph(
            "Turned away",
            "Per call: shed by a queue, refused as a new run because a later stage is full, ended early for a call "
            "of higher priority, and asked of shards of which some did not answer.",
            SHARE,
            [
                _decided("shed", "shed", "red"),
                _decided("refuse_run", "run refused", "orange"),
                _decided("preempted", "preempted", "yellow"),
                _decided("shard_missing", "shard missing", "purple"),
            ],
            width=8,
        ).axis_soft_max(0.1),
        graph(
            "Refused connections",
            "On all gateways and for all stages. They never became calls, so no other panel counts them.",
            PER_SECOND,
            [Query(rate("gateway_refused_connections_total", "", "reason"), "{{reason}}")],
            width=8,
        ),
        graph(
            "Batch size",
            "The inputs in the request that a call went in, on average. It stays at 1 while traffic is thin.",
            COUNT,
            [Query(mean("gateway_batch_size", ONE_STAGE), "inputs")],
            width=8,
            empty="This stage is not batched",
        ),
    ]


def _generation() -> list[Panel]:
    return [
        graph(
            "First token",
            "From a call's arrival to its first token or byte. It grows with the server's queue and the prompt.",
            SECONDS,
            _percentiles("gateway_time_to_first_token_seconds"),
            width=8,
            empty=_NO_TEXT,
        ),
        graph(
            "Time per token",
            "The mean over each answer. It grows with the sequences that the server runs at once.",
            SECONDS,
            _percentiles("gateway_time_per_token_seconds"),
            width=8,
            empty=_NO_TEXT,
        ),
        graph(
            "Caps and cuts",
            "Per call: token limits lowered, answers that came out shorter, and those of them ended at the deadline. "
            "A cap that an answer does not reach costs nothing. The other lines are what the guard and `finish` did.",
            SHARE,
            [
                _decided("cap", "capped", "blue"),
                Query(
                    ratio(rate("gateway_calls_total", f'{ONE_STAGE}, outcome="partial"'), _CALLS), "shortened", "yellow"
                ),
                _decided("cut", "cut", "red"),
                Query(
                    ratio(rate("gateway_calls_total", f'{ONE_STAGE}, outcome="filtered"'), _CALLS),
                    "stopped by the guard",
                    "dark-red",
                ),
                _decided("ending", "ended at a readable place", "orange"),
                _decided("divert", "diverted to finish", "green"),
                _decided("limit_thinking", "thinking limited", "purple"),
                _decided("brief", "asked to be brief", "light-blue"),
                _decided("continue", "continued elsewhere", "dark-green"),
            ],
            width=8,
        ),
    ]


def _cures() -> list[Panel]:
    return [
        graph(
            "Hedges",
            "Second copies per call, and those that answered first. The line is the default limit, max_extra. "
            "Copies that seldom win mean that every replica is slow.",
            SHARE,
            [_per_call("hedges", "sent", "blue"), _per_call("hedges_won", "won", "green")],
            Levels("green", ((0.1, "yellow"),)),
            width=8,
        ).axis_soft_max(0.12),
        graph(
            "Retries",
            "Attempts after a failure, per call.",
            SHARE,
            [_per_call("retries", "retries", "orange")],
            Levels("green", ((0.05, "yellow"),)),
            width=8,
        ).axis_soft_max(0.1),
        graph(
            "Cache",
            "Per call: fresh answers served, waits for an identical call, and stale answers used as a fallback.",
            SHARE,
            [
                _decided("cache_hit", "fresh", "green"),
                _decided("coalesce", "shared", "blue"),
                _decided("cache", "stale", "yellow"),
            ],
            width=8,
        ).axis_soft_max(0.1),
    ]


def _upstreams() -> list[Panel]:
    replica = "{{upstream}} {{replica}}"
    return [
        states(
            "Breakers",
            "Open while any gateway holds the upstream to be failing or slow for this stage. The live page says why.",
            Query(f"max by (upstream) (gateway_breaker_open{{{ONE_STAGE}}})", "{{upstream}}"),
            {0: ("closed", "green"), 1: ("open", "red")},
            empty="This stage has no breaker",
        ),
        states(
            "Replicas",
            "Out while any gateway finds it down, has ejected it or is warming it up.",
            Query(f"min by (upstream, replica) (gateway_replica_ready {_ITS_UPSTREAMS})", replica),
            {0: ("out", "red"), 1: ("ready", "green")},
            empty="No replicas",
        ),
        graph(
            "Requests in flight per replica",
            "From every stage that uses the replica. A slow one is given fewer calls, but holds each for longer.",
            COUNT,
            [Query(f"sum by (upstream, replica) (gateway_replica_in_flight {_ITS_UPSTREAMS})", replica)],
            width=8,
        ),
    ]
