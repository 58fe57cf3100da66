"""The real qdrant-client against its local mode behind HTTP and gRPC, and real Chroma and Milvus Lite servers."""

import asyncio

import chromadb
import grpc
import pytest
from pymilvus import MilvusClient
from qdrant_client import AsyncQdrantClient, QdrantClient, models
from qdrant_client.context_headers import headers
from qdrant_client.http.exceptions import UnexpectedResponse

from gateway.cli.plans.grpc_probe import kind_at
from gateway.client import attach, budget
from tests.real.programs import eventually
from tests.support.ports import free_port
from tests.support.rig import one_stage

NO_TIME = {"X-Remaining-Budget-Ms": "0"}


@pytest.mark.filterwarnings("error::UserWarning")  # the client warns if its version check fails
def test_qdrant_writes_pass_queries_count_and_skip_is_readable(qdrant_url, serve):
    gateway = serve(one_stage("qdrant", 20_000, upstream={"urls": qdrant_url}, fallback=["skip"]))
    client = QdrantClient(url=f"{gateway.url}/p/s")
    client.create_collection("docs", models.VectorParams(size=2, distance="Cosine"))
    with headers(NO_TIME):
        client.upsert("docs", [models.PointStruct(id=1, vector=[1, 0]), models.PointStruct(id=2, vector=[0, 1])])
        assert client.query_points("docs", [0.1, 0.9]).points == []
        assert client.query_batch_points("docs", [models.QueryRequest(query=[1, 0])])[0].points == []
        with pytest.raises(UnexpectedResponse, match="p/s"):
            client.count("docs")
    assert [point.id for point in client.query_points("docs", [0.1, 0.9]).points] == [2, 1]
    assert [line["outcome"] for line in gateway.logged("call", 4)] == ["skipped", "skipped", "timeout", "ok"]
    assert [line["status"] for line in gateway.logged("side_call", 3)] == [200] * 3


def test_chroma_works_behind_a_prefix(chroma_url, serve):
    gateway = serve(one_stage("http", 20_000, upstream={"urls": chroma_url}, idempotent=["*/query"]))
    settings = chromadb.Settings(anonymized_telemetry=False)
    client = chromadb.HttpClient(f"{gateway.url}/p/s", int(gateway.url.rpartition(":")[2]), settings=settings)
    collection = client.create_collection("docs", embedding_function=None)
    collection.add(ids=["east", "north"], embeddings=[[1, 0], [0, 1]], documents=["To the east", "To the north"])
    assert collection.query(query_embeddings=[[0.1, 0.9]], n_results=1)["documents"] == [["To the north"]]
    assert {line["outcome"] for line in gateway.logged("call", 3)} == {"ok"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_qdrant_over_grpc(qdrant_server, serve):
    upstream = {"urls": qdrant_server.url, "grpc_urls": qdrant_server.grpc_url, "forward": "timeout"}
    gateway = serve(one_stage("qdrant", 4000, upstream=upstream, grpc_port=(port := free_port()), fallback=["skip"]))
    options = {"url": f"{gateway.url}/p/s", "prefer_grpc": True, "grpc_port": port}
    client, async_client = attach(QdrantClient(**options)), attach(AsyncQdrantClient(**options))
    client.create_collection("docs", models.VectorParams(size=2, distance="Cosine"))
    with budget(0):
        client.upsert("docs", [models.PointStruct(id=1, vector=[1, 0]), models.PointStruct(id=2, vector=[0, 1])])
        assert client.query_points("docs", [0.1, 0.9]).points == []
        assert [each.points for each in client.query_batch_points("docs", [models.QueryRequest(query=[1, 0])] * 2)] == [
            [],
            [],
        ]
        with pytest.raises(grpc.RpcError, match="p/s"):
            client.count("docs")
    with pytest.raises(grpc.RpcError, match="Collection missing not found"):
        client.query_points("missing", [0.1, 0.9])
    with budget(4000) as run:
        assert [point.id for point in asyncio.run(async_client.query_points("docs", [0.1, 0.9])).points] == [2, 1]
    lines = gateway.logged("call", 5)
    assert [line["outcome"] for line in lines] == ["skipped", "skipped", "timeout", "ok", "ok"]
    assert {line["protocol"] for line in lines} == {"grpc"} and lines[-1]["budget_id"] == run.id


def test_milvus_works_and_only_its_listed_reads_are_cached(milvus_url, serve):
    keys = {"grpc_port": (port := free_port()), "idempotent": ["Search", "Query"], "cache": {"ttl_s": 60}}
    gateway = serve(
        one_stage("grpc", 20_000, upstream={"urls": milvus_url}, pipeline={"correlate": "client-request-id"}, **keys)
    )
    client = MilvusClient(f"http://127.0.0.1:{port}")
    client.create_collection("docs", dimension=2)
    assert client.insert("docs", [{"id": 1, "vector": [1, 0]}, {"id": 2, "vector": [0, 1]}])["insert_count"] == 2
    for number in range(2):
        found = client.search("docs", [[0.1, 0.9]], client_request_id=f"run-{number}")
        assert [hit["id"] for hit in found[0]] == [2, 1]
    client.close()
    eventually(lambda: gateway.logged("call", 1)[-1]["outcome"] != "cached")
    lines = gateway.logged("call", 1)
    assert [line["budget_id"] for line in lines if line["outcome"] != "ok"] == ["run-1"]


def test_init_and_the_live_check_tell_grpc_from_other_http2(qdrant_server, milvus_url, chroma_url, triton_server):
    async def kinds():
        return [await kind_at(url) for url in (qdrant_server.grpc_url, triton_server.grpc_url, milvus_url, chroma_url)]

    assert asyncio.run(kinds()) == ["qdrant", "triton", "grpc", None]
