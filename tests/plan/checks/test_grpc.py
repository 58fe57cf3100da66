import sys
from pathlib import Path

import pytest

from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError
from gateway.upstreams.discovery import ResolvedUrls

TRITON = "kind: triton, urls: 'http://t:8000'"
GRPC = "kind: grpc, urls: 'milvus:19530'"
STATIC = "fallback: [{static: {json: {outputs: [{name: A, datatype: %s, shape: [2], data: %s}]}}}]"


def read(upstream, stage="", *, port="grpc_port: 9000", others="", pipeline=""):
    stages = f"stages: [{{name: s, upstream: u, budget_ms: 50, {', '.join(filter(None, (port, stage)))}}}]"
    text = f"upstreams: {{u: {{{upstream}}}, {others}}}\npipelines: {{p: {{budget_ms: 100, {stages}, {pipeline}}}}}"
    return load(Path("plan.yaml"), {}, text=text)


@pytest.mark.parametrize(
    ("upstream", "addresses"),
    [
        (TRITON, ["http://t:8001"]),
        ("kind: qdrant, urls: ['https://a:6333/under', '[::1]:6333']", ["https://a:6334", "http://[::1]:6334"]),
        (f"{TRITON}, grpc_urls: 'GRPCS://other:1'", ["https://other:1"]),
        ("kind: triton, grpc_urls: 't:8001'", ["http://t:8001"]),
        ("kind: gRPC, urls: 'grpc://m:1'", ["http://m:1"]),
        ("kind: triton, urls: 'dns+http://t:8000'", ["http://10.0.0.1:8001", "http://10.0.0.2:8001"]),
        ("kind: triton, urls: 'dns+http://t:8000', grpc_urls: 't:9'", ["http://10.0.0.1:9", "http://10.0.0.2:9"]),
    ],
)
def test_each_replica_has_one_grpc_address(upstream, addresses):
    plan, warnings, *_ = read(upstream)
    planned, resolved = plan.upstreams["u"], ResolvedUrls("u")
    resolved.addresses["dns+http://t:8000"] = ["10.0.0.1", "10.0.0.2"]
    replicas = resolved.replicas(planned.with_grpc_urls(planned.all_urls))
    assert ([replica.grpc_url for replica in replicas], warnings) == (addresses, [])


@pytest.mark.parametrize(
    ("upstream", "stage", "more", "words"),
    [
        (TRITON, "batch: true", {}, "not batched"),
        ("kind: qdrant, shards: [{urls: a}, {urls: b}]", "", {}, "not merged over gRPC"),
        ("kind: openai, urls: a", "", {}, "of kind openai"),
        (f"{TRITON}, grpc_urls: [a, b]", "", {}, "1 urls and 2 grpc_urls"),
        (f"{TRITON}, grpc_urls: 'a:1/x'", "", {}, "and no path"),
        (f"{TRITON}, grpc_urls: t", "", {}, "has a port"),
        ("kind: triton, urls: [a, b], grpc_urls: ['a:1', 'a:1']", "", {}, "the same gRPC address"),
        ("kind: triton, grpc_urls: 'a:1'", "finish: true", {}, "`finish` is for HTTP"),
        (TRITON, "fallback: {static: {json: {outputs: [], degraded: true}}}", {}, "no field 'degraded'"),
        (TRITON, "fallback: {static: {json: {outputs: [], parameters: {a: [1]}}}}", {}, "must be a text"),
        (f"{GRPC}, grpc_urls: a", "", {}, "List them under `urls`"),
        ("kind: triton, urls: 'dns+http://a', grpc_urls: b", "", {}, "same names"),
        ("kind: triton, urls: ['t:8000', 't:9000']", "", {}, "default gRPC address http://t:8001"),
        (TRITON, "", {"others": "v: {kind: triton, urls: 't:9000'}"}, "default gRPC address http://t:8001"),
        (GRPC, "", {"port": ""}, "Give it a `grpc_port`"),
        (GRPC, "", {"port": "port: 9000"}, "in place of `port`"),
        (GRPC, "port: 9001", {}, "`port` is for HTTP"),
        (TRITON, "port: 9000", {}, "already the HTTP port"),
        (GRPC, "", {"pipeline": "entry: u"}, "an entry route is HTTP"),
        (f"{GRPC}, warm_up: {{path: /x}}", "", {}, "warm-ups are HTTP"),
        (f"{GRPC}, health: {{path: /x}}", "", {}, "standard gRPC health check"),
        (f"{GRPC}, headers: {{Team: 'é'}}", "", {}, "cannot carry"),
        (TRITON, "fallback: {upstream: v}", {"others": "v: {kind: triton, grpc_urls: v}"}, "takes HTTP calls too"),
        (GRPC, "fallback: {static: {json: {}}}", {}, "cannot be written for kind grpc"),
        (TRITON, "fallback: {static: {text: Sorry}}", {}, "answers with tensors"),
        (TRITON, "fallback: {static: {json: {label: none}}}", {}, "no list `outputs`"),
        (TRITON, STATIC % ("FP32", "[1]"), {}, "not its shape"),
        (TRITON, STATIC % ("INT8", "[1, 300]"), {}, "not of type INT8"),
        (TRITON, STATIC % ("BYTES", "[1, 2]"), {}, "not of type BYTES"),
        (TRITON, STATIC % ("FLOAT", "[1, 2]"), {}, "is not one of"),
    ],
)
def test_what_grpc_cannot_do_is_refused(upstream, stage, more, words):
    with pytest.raises(PlanError) as raised:
        read(upstream, stage, **more)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("upstream", "stage", "more", "words"),
    [
        ("kind: triton, urls: 't:9000'", "", {}, "may not be on 8001"),
        (f"{TRITON}, grpc_urls: 't:1'", "", {"port": ""}, "`grpc_urls` has no effect"),
        (GRPC, "hedge: true", {}, "List the reads under `idempotent`"),
        (GRPC, "fallback: skip", {}, "List the reads under `idempotent`"),
        (GRPC, "model: m", {}, "`model` has no effect"),
        (f"{GRPC}, forward: priority", "", {}, "`forward` has no effect"),
    ],
)
def test_a_doubtful_setting_gets_a_warning(upstream, stage, more, words):
    (warning,) = read(upstream, stage, **more).warnings
    assert words in str(warning)


def test_a_plan_that_needs_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc.aio", None)
    assert read(TRITON, port="").warnings == []
    with pytest.raises(PlanError, match=r"pip install '\.\[grpc\]'"):
        read(TRITON)


def test_the_limits_of_tritons_stream_may_be_longer_than_the_allowance():
    assert read(TRITON, "first_token_ms: 1s, idle_ms: 1s, stream_ms: 1h").warnings == []
