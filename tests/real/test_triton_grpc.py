"""tritonclient.grpc against real Triton servers."""

import asyncio
import os
import queue
import signal
import time

import httpx
import numpy
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from qdrant_client import QdrantClient, models
from tritonclient.utils import InferenceServerException

from gateway.client import attach, budget
from tests.support.ports import free_port
from tests.support.rig import one_stage


@pytest.fixture
def through(serve):
    """Serves one stage in front of some Triton servers. Returns the gateway, with its gRPC `address`."""

    def start(servers, budget_ms=20_000, *, upstream=None, **stage):
        urls = {"urls": [each.url for each in servers], "grpc_urls": [each.grpc_url for each in servers]}
        gateway = serve(
            one_stage("triton", budget_ms, upstream=urls | (upstream or {}), grpc_port=(port := free_port()), **stage)
        )
        gateway.address = f"127.0.0.1:{port}"
        return gateway

    return start


def tensor(name, datatype, values):
    made = triton.InferInput(name, values.shape, datatype)
    made.set_data_from_numpy(values)
    return made


def sleeping(milliseconds):
    return [tensor("INPUT", "FP32", numpy.float32([[milliseconds, 1, 2]]))]


def writing(count):
    text = tensor("text_input", "BYTES", numpy.array([b"Hi"], dtype=object))
    return [text, tensor("max_tokens", "INT32", numpy.int32([count])), tensor("stream", "BOOL", numpy.array([True]))]


def executions(server):
    return httpx.get(f"{server.url}/v2/models/slow/stats", trust_env=False).json()["model_stats"][0]["inference_count"]


def test_metadata_passes_errors_are_tritons_own_and_the_repository_is_guarded(triton_server, through):
    with triton.InferenceServerClient(through([triton_server]).address) as client:
        assert client.is_server_ready() and client.get_model_metadata("slow").name == "slow"
        assert client.infer("slow", sleeping(0), compression_algorithm="gzip").as_numpy("OUTPUT").tolist() == [
            [0, 2, 4]
        ]
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*unknown model"):
            client.infer("missing", sleeping(0))
        with pytest.raises(InferenceServerException, match=r"PERMISSION_DENIED.*allow"):
            client.unload_model("slow")


def test_a_30_mb_tensor_is_intact_although_the_request_is_edited(triton_server, through):
    values = numpy.random.default_rng(1).random((1, 7_900_000), numpy.float32)
    gateway = through([triton_server], upstream={"forward": ["priority", "timeout"]}, model="slow")
    with triton.InferenceServerClient(gateway.address) as client:
        assert numpy.array_equal(
            client.infer("renamed", [tensor("INPUT", "FP32", values)]).as_numpy("OUTPUT"), values * 2
        )
    assert gateway.logged("call", 1)[0]["request_bytes"] > 30 << 20


def test_a_late_call_ends_at_its_allowance_and_triton_drops_those_that_were_queued(triton_pair, through):
    gateway = through(triton_pair[:1], 300, breaker=False)
    with triton.InferenceServerClient(gateway.address) as client:
        for sleep_ms in (4000, *[0] * 7):
            with pytest.raises(InferenceServerException, match=r"DEADLINE_EXCEEDED.*Stage p/s.*allowance of 300 ms"):
                client.infer("slow", sleeping(sleep_ms))
    assert all(250 < line["elapsed_ms"] < 800 for line in gateway.logged("call", 8))
    time.sleep(4)
    assert executions(triton_pair[0]) < 8


def test_a_static_answer_comes_before_the_callers_own_timeout(triton_pair, through):
    answer = {"outputs": [{"name": "OUTPUT", "datatype": "FP32", "shape": [1, 1], "data": [0.5]}]}
    with triton.InferenceServerClient(
        through(triton_pair[:1], fallback=[{"static": {"json": answer}}]).address
    ) as client:
        assert client.is_server_ready()
        assert client.infer("slow", sleeping(3000), client_timeout=1).as_numpy("OUTPUT").tolist() == [[0.5]]


def test_a_straggler_is_hedged(triton_pair, through):
    gateway = through(triton_pair, hedge={"after_ms": 200, "max_extra": 1})
    with triton.InferenceServerClient(triton_pair[0].grpc_url.removeprefix("http://")) as direct:
        direct.async_infer("slow", sleeping(15_000), lambda result, error: None)
        with triton.InferenceServerClient(gateway.address) as client:
            for _ in range(4):
                assert client.infer("slow", sleeping(0)).as_numpy("OUTPUT").tolist() == [[0, 2, 4]]
    lines = gateway.logged("call", 4)
    assert max(line["elapsed_ms"] for line in lines) < 5000
    assert any(decision["action"] == "hedge_won" for line in lines for decision in line["decisions"])


def test_a_killed_replica_is_hidden_from_the_async_client(triton_pair, through):
    gateway = through(triton_pair, retry=True)

    async def calls():
        async with attach(tritonclient.grpc.aio.InferenceServerClient(gateway.address)) as client:

            async def one_by_one():
                with budget(60_000):
                    return [(await client.infer("slow", sleeping(50))).as_numpy("OUTPUT")[0, 0] for _ in range(15)]

            asyncio.get_running_loop().call_later(0.5, os.killpg, triton_pair[0].process.pid, signal.SIGKILL)
            return await asyncio.gather(*(one_by_one() for _ in range(4)))

    assert asyncio.run(calls()) == [[100] * 15] * 4
    lines = gateway.logged("call", 60)
    assert {"retry", "failover"} & {decision["action"] for line in lines for decision in line["decisions"]}
    assert len({line["budget_id"] for line in lines}) == 4


def test_one_stream_carries_requests_for_longer_than_an_allowance(triton_server, through):
    gateway, results = through([triton_server], 500), queue.Queue()
    with attach(triton.InferenceServerClient(gateway.address)) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("text_output")[0]))
        for count in (40, 5):
            client.async_stream_infer("writer", writing(count))
            assert [results.get(timeout=30) for _ in range(count)] == [b" word"] * count
        client.async_stream_infer("missing", writing(1))
        assert "unknown model" in str(results.get(timeout=30))
        client.stop_stream()
    (line,) = gateway.logged("call", 1)
    assert (line["outcome"], line["grpc_status"]) == ("ok", "OK") and line["total_ms"] > 800


def test_the_async_clients_stream_ends_with_its_answers(triton_server, through):
    async def requests():
        yield {"model_name": "writer", "inputs": writing(7)}

    async def words(address):
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            return [
                error or result.as_numpy("text_output")[0] async for result, error in client.stream_infer(requests())
            ]

    assert asyncio.run(words(through([triton_server]).address)) == [b" word"] * 7


def test_one_run_has_stages_of_both_protocols(triton_server, qdrant_server, serve):
    upstreams = {"triton": {"kind": "triton", "urls": triton_server.url, "grpc_urls": triton_server.grpc_url}}
    upstreams["qdrant"] = {"kind": "qdrant", "urls": qdrant_server.url}
    stages = [
        {"name": "intent", "upstream": "triton", "grpc_port": (port := free_port())},
        {"name": "retrieval", "upstream": "qdrant"},
    ]
    gateway = serve({"upstreams": upstreams, "pipelines": {"p": {"budget_ms": 20_000, "stages": stages}}})
    search = attach(QdrantClient(url=f"{gateway.url}/p/retrieval"))
    search.create_collection("docs", models.VectorParams(size=3, distance="Cosine"))
    with attach(triton.InferenceServerClient(f"127.0.0.1:{port}")) as intent, budget(20_000) as run:
        search.query_points("docs", intent.infer("slow", sleeping(300)).as_numpy("OUTPUT")[0].tolist())
    first, second = gateway.logged("call", 2)
    (line,) = gateway.logged("run", 1)
    assert (first["protocol"], second.get("protocol"), line["budget_id"], line["calls"]) == ("grpc", None, run.id, 2)
    assert second["remaining_in_ms"] < 19_700
