import asyncio
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client.openmetrics.exposition import generate_latest
from pytest import approx

from gateway.core import WireProtocol
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.traffic import by_host, with_spare
from tests.support.upstreams import CHAT, STREAM, Llm, answers, hangs, recording, streams
from tests.support.virtual_time import pause

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{CALLER}-01"}


class Traced(Rig):
    def __init__(self, plan, handler, sampler=DEFAULT_ON):
        provider, self._exporter = TracerProvider(sampler, shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        super().__init__(plan, handler, provider)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    @property
    def named(self):
        return {span.name: span for span in self.spans}


def ms_within(parent, span):
    return [(at - parent.start_time) / 1e6 for at in (span.start_time, span.end_time)]


@pytest.mark.parametrize("body", [CHAT, STREAM | {"stream_options": {"include_usage": True}}])
async def test_a_call_has_children_for_its_queue_attempt_first_token_and_generation(body):
    rig = Traced(one_stage("openai", 1000, owner="llm"), Llm(length=20))
    await rig.call(GENERATE, body | {"max_tokens": 50}, headers=SAMPLED, left=800)
    children = rig.named
    call = children.pop("p/s")
    assert (call.kind, f"{call.parent.span_id:016x}") == (SpanKind.SERVER, CALLER)
    assert {(f"{span.context.trace_id:032x}", span.parent.span_id) for span in children.values()} == {
        (TRACE, call.context.span_id)
    }
    times = {"queue": [0, 0], "attempt": [0, 220], "first token": [0, 30], "generation": [30, 220]}
    assert {name: ms_within(call, span) for name, span in children.items()} == {k: approx(v) for k, v in times.items()}
    assert rig.seen[0].header("traceparent") == f"00-{TRACE}-{children['attempt'].context.span_id:016x}-01"
    expected = {
        "budget.remaining_in_ms": 800,
        "budget.allowance_ms": 800,
        "budget.elapsed_ms": 220,
        "budget.outcome": "ok",
        "budget.owner": "llm",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.usage.input_tokens": 1,
        "gen_ai.usage.output_tokens": 20,
    }
    assert {key: call.attributes[key] for key in expected} == expected


@pytest.mark.parametrize("server", ["vllm", "llama-server"])
@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
async def test_the_servers_own_token_counts_are_given(server, api):
    path, body, whole, events = recording(server, api)
    rig = Traced(one_stage("openai", 5000), streams(*events))
    await rig.call(f"/p/s{path}", body)
    prompt_keys = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    assert rig.named["p/s"].attributes["gen_ai.usage.input_tokens"] == sum(
        whole["usage"].get(k, 0) for k in prompt_keys
    )


async def test_each_attempt_is_its_own_upstreams_parent_and_the_one_that_answered_names_the_model():
    plan = one_stage("openai", 1000, hedge={"after_ms": 100}, fallback=[{"upstream": "spare", "model": "mini"}])
    rig = Traced(with_spare(plan), by_host(u=hangs, spare=Llm(length=5)))
    await rig.call(GENERATE, CHAT, headers=SAMPLED)
    attempts = [span for span in rig.spans if span.kind is SpanKind.CLIENT]
    assert [span.name for span in attempts] == ["attempt", "attempt (hedge)", "attempt (fallback)"]
    parents = [seen.header("traceparent").split("-")[2] for seen in rig.seen]
    assert parents == [f"{span.context.span_id:016x}" for span in attempts]
    assert [span.attributes.get("budget.cancelled") for span in attempts] == [True, True, None]
    assert {span.status.status_code for span in rig.spans} == {StatusCode.UNSET}
    assert rig.named["p/s"].attributes["gen_ai.request.model"] == "mini"


async def test_a_failure_marks_its_attempt_and_its_call():
    rig = Traced(one_stage("http", 100), hangs)
    await rig.call("/p/s/x")
    for name in ("p/s", "attempt"):
        span = rig.named[name]
        assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "deadline_exceeded")


async def test_calls_with_only_an_id_share_a_trace_under_a_span_for_their_run():
    rig = Traced(five_stages(), answers(after=10))
    for run, stage in (("a", "intent"), ("b", "intent"), ("a", "extraction")):
        await rig.call(f"/chat/{stage}/x", run=run)
    await pause(20_000)
    runs = {span.context.span_id: span for span in rig.spans if span.name == "chat"}
    calls = [span for span in rig.spans if span.kind is SpanKind.SERVER]
    assert [runs[call.parent.span_id].attributes["budget.id"] for call in calls] == ["a", "b", "a"]
    assert sorted(Counter(span.context.trace_id for span in rig.spans).values()) == [4, 7]
    assert [run.parent for run in runs.values()] == [None, None]


async def test_a_run_that_the_application_traces_gets_no_span_of_its_own():
    rig = Traced(five_stages(), answers())
    await rig.call("/chat/extraction/x", run="r", headers=SAMPLED)
    await pause(5000)
    assert rig.log.of("run") and "chat" not in rig.named


async def test_a_run_is_sampled_whole_or_not_at_all():
    rig = Traced(five_stages(), answers(), ParentBasedTraceIdRatio(0.3))
    for stage in ("intent", "extraction"):
        for run in range(200):
            await rig.call(f"/chat/{stage}/x", run=run)
    await pause(5000)
    sizes = Counter(span.context.trace_id for span in rig.spans)
    assert set(sizes.values()) == {7} and 30 < len(sizes) < 90


async def test_only_a_kept_trace_is_named_by_exemplars_and_the_log():
    rig = Traced(one_stage("openai", 1000), Llm(length=20))
    await rig.call(GENERATE, CHAT, run="a", headers={"traceparent": f"00-{TRACE}-{CALLER}-00"})
    await pause(2000)
    assert not rig.spans and "trace_id" not in rig.last_line and rig.seen[0].header("traceparent").endswith("-00")
    assert TRACE.encode() not in generate_latest(rig.recorder.metrics.registry)
    await rig.call(GENERATE, CHAT, run="b", headers=SAMPLED)
    await pause(2000)
    families = rig.recorder.metrics.registry.collect()
    marked = {family.name for family in families for sample in family.samples if sample.exemplar}
    assert len(marked) == 6 and rig.last_line["trace_id"] == TRACE
    assert [waterfall.id for waterfall in rig.recorder.history["p"].latest(TRACE)] == ["b"]


async def test_trace_state_and_baggage_pass_on_and_a_broken_parent_starts_a_new_trace():
    rig, baggage = Traced(one_stage("http", 100), answers()), "a=b%20c;ttl=3, not valid"
    await rig.call("/p/s/x", headers=SAMPLED | {"tracestate": "congo=t61", "baggage": baggage})
    await rig.call("/p/s/x", headers={"traceparent": "é-nonsense", "tracestate": "congo=t61"})
    assert [seen.header("tracestate") for seen in rig.seen] == ["congo=t61", None]
    assert rig.seen[0].header("baggage") == baggage and rig.seen[1].header("traceparent").startswith("00-")


async def test_a_side_call_has_no_span_and_keeps_its_parent():
    rig = Traced(one_stage("openai", 100), answers())
    await rig.call("/p/s/v1/models", method="GET", headers=SAMPLED)
    assert not rig.spans and rig.seen[0].header("traceparent") == SAMPLED["traceparent"]


async def test_a_shared_call_that_outlives_its_leader_leaves_no_span_open():
    rig = Traced(one_stage("http", 500, idempotent=True, cache={}), answers(after=100))
    await asyncio.gather(rig.call("/p/s/x", leave_after=30), rig.call("/p/s/x"))
    assert Counter(span.name for span in rig.spans) == {"p/s": 2, "attempt": 1, "queue": 1}


@pytest.mark.parametrize("body", [CHAT | {"max_tokens": 1e300, "model": ["s3cret"], "user": "s3cret"}, b"s3cret", []])
async def test_spans_hold_no_secret_and_nothing_that_otlp_cannot_carry(body):
    plan = one_stage("openai", 300, upstream={"headers": {"Api-Key": "s3cret"}})
    rig = Traced(plan, answers({"error": {"message": "s3cret"}}, status=500))
    await rig.call(GENERATE + "?key=s3cret", body, headers={"authorization": "s3cret"})
    await rig.call(GENERATE, body, left="s3cret")
    await rig.call("/p/s/s3cret", body)
    assert len(rig.spans) >= 5 and "s3cret" not in "".join(span.to_json() for span in rig.spans)
    assert all("gen_ai.request.max_tokens" not in span.attributes for span in rig.spans)


async def test_a_grpc_call_has_the_rpc_attributes_and_its_own_port():
    rig = Traced(one_stage("qdrant", 100, grpc_port=1), hangs)
    await rig.call_live(WireProtocol.GRPC, "/qdrant.Points/Search", b"")
    await pause(1)
    call, attempt = rig.named["p/s"].attributes, rig.named["attempt"].attributes
    assert (call["rpc.system.name"], call["rpc.response.status_code"]) == ("grpc", "DEADLINE_EXCEEDED")
    assert attempt["server.port"] == 6334 and "http.request.method" not in {*call, *attempt}
    assert rig.seen[0].header("traceparent")
