"""The real qdrant-client against its local mode behind HTTP, and a real Chroma server as kind `http`."""

import chromadb
import pytest
from qdrant_client import QdrantClient, models
from qdrant_client.context_headers import headers
from qdrant_client.http.exceptions import UnexpectedResponse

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
