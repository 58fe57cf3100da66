"""`gateway serve`, set up by the standard variables, and OTLP receivers on loopback."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from gateway.lab.processes import child
from gateway.server.hosting import listen, url_of
from gateway.telemetry.tracing import CannotTrace, destination
from tests.support.ports import absent_url
from tests.support.rig import one_stage
from tests.support.upstreams import CHAT

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
ENDPOINT, PROTOCOL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OTEL_SERVICE_NAME": "g"}, None),
        ({ENDPOINT: " "}, None),
        ({ENDPOINT: "http://c:4318", "OTEL_SDK_DISABLED": "True"}, None),
        ({ENDPOINT: "http://c:4318", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, ("http/protobuf", "localhost:4318")),
        ({ENDPOINT: "https://user:s3cret@c/otlp"}, ("http/protobuf", "c")),
        ({ENDPOINT: "http://c:4317/"}, ("grpc", "c:4317")),
        ({ENDPOINT: "c:9", PROTOCOL: "GRPC"}, ("grpc", "c:9")),
        ({ENDPOINT: "http://a", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://b/v1/traces"}, ("http/protobuf", "b")),
    ],
)
def test_the_standard_variables_say_where_spans_go(environment, expected):
    assert destination(environment) == expected


@pytest.mark.parametrize(
    "environment",
    [
        {ENDPOINT: "c:4318"},
        {ENDPOINT: "http://[c"},
        {ENDPOINT: "http://c", PROTOCOL: "http/json"},
        {"OTEL_TRACES_EXPORTER": "zipkin"},
    ],
)
def test_a_setting_that_cannot_work_is_named(environment):
    with pytest.raises(CannotTrace, match=list(environment)[-1]):
        destination(environment)


@contextlib.contextmanager
def receiver_over_http(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            received.extend(otlp.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {ENDPOINT: f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@contextlib.contextmanager
def receiver_over_grpc(received):
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield {ENDPOINT: f"http://127.0.0.1:{port}", PROTOCOL: "grpc"}
    server.stop(None)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    with child(folder / "mock.out", "mock", "--port", 0) as mock:
        plan = one_stage("openai", 60_000, upstream={"urls": mock.server_urls()["small_generation"]})
        (folder / "plan.yaml").write_text(json.dumps(plan))
        arguments = ("serve", folder / "plan.yaml", "--port", 0, "--admin-port", 0)
        yield lambda environment: child(folder / "gateway.out", *arguments, environment=environment)


def ask(gateway, **headers):
    url = f"{gateway.gateway_urls()[0]}/p/s/v1/chat/completions"
    httpx.post(url, json=CHAT | {"max_tokens": 5}, headers=headers, trust_env=False, timeout=60).raise_for_status()


@pytest.mark.parametrize("receiver", [receiver_over_http, receiver_over_grpc])
def test_spans_reach_a_receiver_with_the_right_parents(serve, receiver):
    received, settings = [], {"OTEL_SERVICE_NAME": "edge", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with receiver(received) as environment, serve(environment | settings) as gateway:
        ask(gateway, traceparent=f"00-{TRACE}-{CALLER}-01")
    spans = [span for resource in received for scope in resource.scope_spans for span in scope.spans]
    names = {span.span_id.hex(): span.name for span in spans} | {CALLER: "the caller"}
    children = dict.fromkeys(("queue", "attempt", "first token", "generation"), "p/s")
    assert {span.name: names[span.parent_span_id.hex()] for span in spans} == {"p/s": "the caller", **children}
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert {each.key: each.value.string_value for each in received[0].resource.attributes}["service.name"] == "edge"


def test_a_dead_collector_costs_one_notice_and_no_call_and_shows_no_secret(serve):
    environment = {ENDPOINT: absent_url(), "OTEL_EXPORTER_OTLP_HEADERS": "Bearer s3cret"}
    with serve(environment | {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_EXPORTER_OTLP_TIMEOUT": "1"}) as gateway:
        for _ in range(5):
            ask(gateway, traceparent=f"00-{TRACE}-{CALLER}-01", tracestate="s3cret")
        gateway.wait_for(r"Traces to 127.0.0.1:\d+: spans cannot be delivered")
    assert gateway.said.count("Traces to") == 2 and "s3cret" not in gateway.said


@pytest.mark.parametrize(
    "setting", [{PROTOCOL: "smoke"}, {"OTEL_PROPAGATORS": "tracecontext, smoke"}, {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}]
)
def test_a_wrong_setting_only_warns(serve, setting):
    with listen("127.0.0.1", 0) as collector, serve({ENDPOINT: url_of(collector)} | setting) as gateway:
        ask(gateway)
    assert "Warning: " in gateway.said and "Traceback" not in gateway.said


def test_with_traces_off_the_sdk_is_not_loaded():
    program = "import sys, gateway.cli.serve; sys.exit('opentelemetry.sdk' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
