import pytest
from pytest import approx

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import CHAT, Llm, answers, hangs


@pytest.mark.parametrize(
    ("kind", "request_line"),
    [
        *(("openai", f"POST {path}") for path in ("/sleep", "//sleep/", "/%73leep", "/collective_rpc", "/props")),
        *(
            ("openai", f"POST {path}")
            for path in ("/v1/load_lora_adapter", "/v1//unload_lora_adapter;x", "/new_switch")
        ),
        *(("openai", f"POST /v1/{up}/sleep") for up in ("..", "%2e%2e", "%252e%252e", "x/..%2f..", "..;")),
        ("triton", "POST /v2/repository/models/m/unload"),
        ("triton", "POST /v2/systemsharedmemory/region/r/register"),
        ("openai", "DELETE /"),
        ("triton", "POST /v2/logging"),
        ("triton", "POST /v2/models/m/trace/setting"),
        ("qdrant", "POST /snapshots"),
        ("qdrant", "DELETE /cluster/peer/1"),
        ("qdrant", "PUT /collections/c/snapshots/recover"),
        ("qdrant", "POST /collections/c/truncate_unapplied_wal"),
        ("qdrant", "POST /collections/c/a_route_of_the_next_release"),
        ("qdrant", "GET /collections/c/a_route_of_the_next_release"),
        *(("qdrant", f"PUT /collections/{name}/shards") for name in (";c", ".", "%20", "%2e")),
        ("qdrant", "PUT /collections/;c/snapshots/recover"),
        ("qdrant", "POST /collections/c%2Fpoints/delete"),
        *(
            ("openai", f"POST /v1/{path}")
            for path in ("models/m/load", "models/a%2Fb/unload", "models", "model/unload")
        ),
        *(("openai", f"DELETE /v1/{path}") for path in ("models/m", "anything")),
        ("openai", "POST /v2/repository/models/m/unload"),
        ("openai", "GET /release_memory_occupation"),
        ("openai", "POST /api/pull"),
        ("http", "GET /a/../../b"),
    ],
)
async def test_operator_routes_and_climbing_paths_are_refused(kind, request_line):
    method, path = request_line.split()
    rig = Rig(one_stage(kind, 100, fallback=["skip"]), answers())
    got = await rig.call("/p/s" + path, {}, method=method)
    assert (got.status, got.outcome, rig.seen) == (403, "rejected", [])
    assert b"allow" in got.body and rig.in_flight == 0


async def test_allow_opens_only_what_it_lists():
    rig = Rig(one_stage("openai", 100, upstream={"allow": ["/sleep", "/v1/*"]}), answers())
    paths = ("/sleep?level=1", "/v1/load_lora_adapter", "/wake_up", "/v1/../wake_up")
    assert [(await rig.call("/p/s" + path, {})).status for path in paths] == [200, 200, 403, 403]


@pytest.mark.parametrize(
    ("kind", "request_line"),
    [
        ("openai", "GET /v1/models"),
        ("openai", "POST /tokenize"),
        ("triton", "GET /v2/models/m/ready"),
        ("qdrant", "GET "),
        ("qdrant", "PUT /collections/c/points"),
        ("qdrant", "POST /collections/c/points/batch"),
    ],
)
async def test_a_side_call_has_its_own_limit_no_fallback_and_no_part_in_the_figures(kind, request_line):
    method, _, path = request_line.partition(" ")
    rig = Rig(one_stage(kind, 100, fallback=["skip"], limits={"side_call_ms": 5000}), answers(after=900))
    assert (await rig.call("/p/s" + path, method=method, run="r", left=0)).json == {"ok": True}
    rig.upstream.handler = hangs
    got = await rig.call("/p/s" + path, method=method)
    assert (got.status, got.took) == (504, approx(5000)) and b"side_call_ms" in got.body
    assert (rig.metric("stage_duration_seconds_count"), rig.metric("calls_total")) == (0, 0)
    assert (len(rig.log.of("side_call")), rig.metric("side_calls_total"), len(rig.stacks.runs["p"])) == (2, 2, 0)


@pytest.mark.parametrize(
    "path", ["", "/", "/invocations", "/encode", "/openai/deployments/d/embeddings", "/openai/v1/embeddings"]
)
async def test_inference_routes_outside_v1_are_the_stages_work(path):
    rig = Rig(one_stage("openai", 100), answers())
    assert (await rig.call("/p/s" + path, {})).status == 200 and rig.seen[0].request.repeatable and rig.log.of("call")


async def test_azures_prefix_is_cut_like_any_chat_and_hides_no_operator_route():
    rig, prefix = Rig(one_stage("openai", 100), Llm()), "/p/s/openai/deployments/d"
    assert (await rig.call(f"{prefix}/chat/completions?api-version=1", CHAT)).outcome == "partial"
    paths = ("/../../../sleep", "/load_lora_adapter", "/v1/load_lora_adapter")
    assert [(await rig.call(prefix + path, {})).status for path in paths] == [403] * 3


@pytest.mark.parametrize("path", ["/v1/decisions", "/v1/models/m:predict", "/v2/models/m/versions/1/infer"])
async def test_an_unknown_route_under_v1_is_the_stages_work_unless_it_manages_models(path):
    rig = Rig(one_stage("openai", 100), answers())
    assert (await rig.call("/p/s" + path, {})).status == 200 and rig.log.of("call")


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/api/generate", {"model": "m", "keep_alive": 0}),
        ("/api/generate", {"model": "m", "prompt": "a", "PROMPT": ""}),
        ("/api/generate", b'{"model": "m", "keep_alive": 0} and more'),
        ("/api/chat", {"model": "m", "messages": []}),
    ],
)
async def test_ollamas_requests_to_load_or_unload_are_the_operators(route, body, mode):
    closed, opened = (Rig(one_stage("openai", 100, mode=mode, upstream={"allow": a}), answers()) for a in ([], route))
    assert [(await rig.call("/p/s" + route, body)).status for rig in (closed, opened)] == [403, 200]
    assert not closed.seen


@pytest.mark.parametrize("route", ["/api/chat", "/api/embed"])
@pytest.mark.parametrize(
    ("keep_alive", "is_sent"), [(0, False), ("0m0s", False), ("1ms", False), ("0.5h", True), (-1, True), (30, True)]
)
async def test_a_prompt_is_answered_but_does_not_unload_the_model(route, keep_alive, is_sent):
    rig = Rig(one_stage("openai", 100), answers())
    got = await rig.call("/p/s" + route, CHAT | {"keep_alive": keep_alive})
    assert (got.status, "keep_alive" in rig.seen[0].json) == (200, is_sent)
    assert got.header("x-budget-decisions") == (None if is_sent else "keep_loaded")


async def test_allow_may_name_a_method():
    rig = Rig(
        one_stage("qdrant", 100, upstream={"headers": {"api-key": "k"}, "allow": "delete /collections/t*/"}), answers()
    )
    assert (await rig.call("/p/s/collections/t1", method="DELETE")).status == 200
    assert (await rig.call("/p/s/collections/t1/snapshots/recover", method="PUT")).status == 403


@pytest.mark.parametrize(
    ("headers", "allow", "deletes"),
    [({"api-key": "k"}, [], False), ({"api-key": "k"}, ["/collections/c*"], True), ({"x-team": "a"}, [], True)],
)
async def test_the_plans_key_is_lent_for_writing_but_not_for_deleting_a_collection(headers, allow, deletes):
    rig = Rig(one_stage("qdrant", 100, upstream={"headers": headers, "allow": allow}), answers())
    for rest in ("", "/", "/snapshots/s", "/vectors/v"):
        assert (await rig.call("/p/s/collections/c" + rest, method="DELETE")).status == (200 if deletes else 403)
    for line in ("PUT ", "PATCH ", "PUT /points", "POST /points/delete", "DELETE /index/f", "POST /snapshots", "GET "):
        method, _, rest = line.partition(" ")
        assert (await rig.call("/p/s/collections/my%20docs" + rest, {}, method=method)).status == 200
