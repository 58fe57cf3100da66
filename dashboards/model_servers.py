"""Model servers: what vLLM and Triton say of themselves, beside what the gateway sees."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.board import board, variable
from dashboards.panels import COUNT, PER_SECOND, SECONDS, SHARE, Levels, Panel, Query, graph
from dashboards.promql import STAGES, mean, rate, ratio

_VLLM, _TRITON = 'model_name=~"$vllm_model"', 'model=~"$triton_model"'
_NO_VLLM = "No data from vLLM. Is its /metrics scraped?"
_NO_TRITON = "No data from Triton. Is its metrics port, 8002, scraped?"


def dashboard() -> Dashboard:
    models = [
        variable("vllm_model", "vLLM model", "vllm:num_requests_running", "model_name", many=True),
        variable("triton_model", "Triton model", "nv_inference_request_success", "model", many=True),
    ]
    about = "What vLLM and Triton say of themselves, beside what the gateway sees."
    rows = {"vLLM beside the gateway": _vllm_times(), "vLLM's memory": _vllm_memory(), "Triton": _triton()}
    return board("gateway-model-servers", about, rows, variables=models)


def _both_views(servers_histogram: str, gateways_histogram: str) -> list[Query]:
    return [
        Query(mean(servers_histogram, _VLLM, "instance"), "vLLM {{instance}}"),
        Query(mean(gateways_histogram, STAGES, "stage"), "gateway: {{stage}}"),
    ]


def _vllm_times() -> list[Panel]:
    # Means, because the first bucket of these histograms ends at 300 ms.
    phases = [
        Query(mean(f"vllm:request_{phase}_time_seconds", _VLLM), phase, colour)
        for phase, colour in (("queue", "red"), ("prefill", "orange"), ("decode", "blue"))
    ]
    generating = f"and on (stage) gateway_time_per_token_seconds_count{{{STAGES}}}"
    seen = f"{mean('gateway_stage_duration_seconds', STAGES, 'stage')} {generating}"
    return [
        graph(
            "Queue, prefill and decode",
            "The mean request in vLLM, under the mean call as the gateway sees it. vLLM leaves out the requests "
            "that were aborted, and so every answer that the gateway cut.",
            SECONDS,
            [*phases, Query(seen, "gateway: {{stage}}", "text", is_limit=True)],
            stacked=True,
            empty=_NO_VLLM,
        ),
        graph(
            "Running and waiting",
            "Waiting requests mean that --max-num-seqs or the KV cache is the limit.",
            COUNT,
            [
                Query(f"sum by (instance) (vllm:num_requests_running{{{_VLLM}}})", "running on {{instance}}"),
                Query(f"sum by (instance) (vllm:num_requests_waiting{{{_VLLM}}})", "waiting on {{instance}}"),
                Query(
                    f"sum by (stage) (gateway_in_flight{{{STAGES}}}) {generating}",
                    "gateway: {{stage}}",
                    "text",
                    is_limit=True,
                ),
            ],
            empty=_NO_VLLM,
        ),
        graph(
            "First token",
            "Means. A gateway figure well above every server's is the network, a proxy between them, or retries.",
            SECONDS,
            _both_views("vllm:time_to_first_token_seconds", "gateway_time_to_first_token_seconds"),
            empty=_NO_VLLM,
        ),
        graph(
            "Time per token",
            "Means. One server above the others is short of GPU; all of them rising together is load.",
            SECONDS,
            _both_views("vllm:inter_token_latency_seconds", "gateway_time_per_token_seconds"),
            empty=_NO_VLLM,
        ),
    ]


def _vllm_memory() -> list[Panel]:
    hits, queries = (rate(f"vllm:prefix_cache_{name}_total", _VLLM, "instance") for name in ("hits", "queries"))
    return [
        graph(
            "KV-cache use",
            "Once it is full, new requests wait and running ones are preempted.",
            SHARE,
            [Query(f"max by (instance) (vllm:kv_cache_usage_perc{{{_VLLM}}})", "{{instance}}")],
            Levels("green", ((0.9, "red"),)),
            width=8,
            empty=_NO_VLLM,
        ).max(1),
        graph(
            "Prefix-cache hits",
            "The share of prompt tokens that needed no prefill. It is higher when prompts begin with what they share.",
            SHARE,
            [Query(ratio(hits, queries), "{{instance}}")],
            width=8,
            empty=_NO_VLLM,
        ).max(1),
        graph(
            "Preemptions",
            "Requests put back in the queue for lack of KV cache. Each stalls its answer and is computed again.",
            PER_SECOND,
            [Query(rate("vllm:num_preemptions_total", _VLLM, "instance"), "{{instance}}")],
            Levels("green", ((0.01, "red"),)),
            width=8,
            empty=_NO_VLLM,
        ).axis_soft_max(0.1),
    ]


def _triton() -> list[Panel]:
    def total(name: str) -> str:
        return rate(f"nv_inference_{name}", _TRITON, "model")

    def mean_s(name: str) -> str:
        return ratio(f"{total(f'{name}_duration_us')} / 1e6", total("request_success"))

    on_triton = f'and on (stage) gateway_stage_upstream_info{{{STAGES}, kind="triton"}}'
    return [
        graph(
            "Triton's queue time",
            "The mean wait for a free model instance, the batcher's own delay included.",
            SECONDS,
            [Query(mean_s("queue"), "{{model}}")],
            empty=_NO_TRITON,
        ),
        graph(
            "Triton beside the gateway",
            "Means. Triton finishes the work that the gateway abandons, so with hedges or timeouts it is the higher.",
            SECONDS,
            [
                Query(mean_s("request"), "Triton: {{model}}"),
                Query(
                    f"{mean('gateway_stage_duration_seconds', STAGES, 'stage')} {on_triton}",
                    "gateway: {{stage}}",
                    is_limit=True,
                ),
            ],
            empty=_NO_TRITON,
        ),
        graph(
            "Pending requests",
            "Received and not yet running.",
            COUNT,
            [Query(f"sum by (model) (nv_inference_pending_request_count{{{_TRITON}}})", "{{model}}")],
            empty=_NO_TRITON,
        ),
        graph(
            "Batch size",
            "Inferences per execution. A long queue with batches of one means that dynamic batching is off.",
            COUNT,
            [Query(ratio(total("count"), total("exec_count")), "{{model}}")],
            empty=_NO_TRITON,
        ),
    ]
