"""The simulated servers' /metrics, under the real servers' names, so that the dashboards fill without a GPU."""

from collections.abc import Iterator

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import UnknownMetricFamily

_PHASE_EDGES_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 30, 60)
_TOKEN_EDGES_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class VllmMetrics:
    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        names, values = ("engine", "model_name"), ("0", model)

        def gauge(name: str) -> Gauge:
            return Gauge(f"vllm:{name}", "Simulated.", names, registry=self.registry).labels(*values)

        def counter(name: str) -> Counter:
            return Counter(f"vllm:{name}", "Simulated.", names, registry=self.registry).labels(*values)

        def histogram(name: str, edges: tuple[float, ...]) -> Histogram:
            return Histogram(f"vllm:{name}", "Simulated.", names, registry=self.registry, buckets=edges).labels(*values)

        self.running, self.waiting = gauge("num_requests_running"), gauge("num_requests_waiting")
        self.kv_cache = gauge("kv_cache_usage_perc")
        self.prefix_queries, self.prefix_hits = counter("prefix_cache_queries"), counter("prefix_cache_hits")
        self.tokens = counter("generation_tokens")
        counter("num_preemptions")  # the simulated cache never runs out
        self.queue, self.prefill, self.decode = (
            histogram(f"request_{phase}_time_seconds", _PHASE_EDGES_S) for phase in ("queue", "prefill", "decode")
        )
        self.first_token = histogram("time_to_first_token_seconds", _TOKEN_EDGES_S)
        self.between_tokens = histogram("inter_token_latency_seconds", _TOKEN_EDGES_S)


class TritonMetrics:
    """A collector for Triton's metrics, whose counters lack the _total that prometheus-client would add."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.pending = self._answered = 0
        self._queue_s = self._compute_s = 0.0
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def answered(self, queue_s: float, compute_s: float) -> None:
        self._answered += 1
        self._queue_s += queue_s
        self._compute_s += compute_s

    def collect(self) -> Iterator[UnknownMetricFamily]:
        values = {
            **dict.fromkeys(("request_success", "count", "exec_count"), self._answered),
            "pending_request_count": self.pending,
            "queue_duration_us": self._queue_s * 1e6,
            "compute_infer_duration_us": self._compute_s * 1e6,
            "request_duration_us": (self._queue_s + self._compute_s) * 1e6,
        }
        for name, value in values.items():
            family = UnknownMetricFamily(f"nv_inference_{name}", "Simulated.", labels=["model", "version"])
            family.add_metric([self._model, "1"], value)
            yield family


def expose(app: FastAPI, registry: CollectorRegistry) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})
