"""Batches, forwarded fields and shards, with the official clients on real servers."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy
import pytest
import tritonclient.http as triton
from openai import OpenAI
from qdrant_client import QdrantClient, models
from tritonclient.utils import InferenceServerException

from tests.real.programs import RECIPES, server
from tests.support.rig import one_stage

BATCH = {"window_ms": 300, "max_size": 4}


def at_once(ask, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(ask, items))


def actions_of(gateway, count):
    return {decision["action"] for line in gateway.logged("call", count) for decision in line["decisions"]}


def until_decided(gateway, action, calls_a_round):
    """Threads start at the machine's mercy, and a call that comes alone is not batched."""
    for rounds in range(1, 11):
        yield
        if action in actions_of(gateway, rounds * calls_a_round):
            return
    pytest.fail(f"No call had the decision {action}.")


def infer(url, model, name, values, *, binary=True, **options):
    datatype = "BYTES" if values.dtype == object else "FP32"
    tensor = triton.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values, binary_data=binary)
    output = {"slow": "OUTPUT", "intent": "LABEL"}[model]
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        result = client.infer(model, [tensor], outputs=[triton.InferRequestedOutput(output, binary)], **options)
    return result.as_numpy(output).tolist(), result.get_response().get("id")


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("model", ["slow", "intent"])
def test_batched_tensors_equal_unbatched_ones(triton_url, serve, model, binary):
    upstream = {"urls": triton_url, "forward": ["priority", "timeout"]}
    gateway = serve(one_stage("triton", 60_000, upstream=upstream, batch=BATCH))

    def ask(url, number):
        rows = range(number, number + 1 + number % 2)
        if model == "slow":
            name, values = "INPUT", numpy.float32([[20, row, row / 7] for row in rows])
        else:
            name, values = (
                "TEXT",
                numpy.array([[["Hé", "a refund", "my order"][row % 3] * row] for row in rows], object),
            )
        return infer(url, model, name, values, binary=binary, request_id=str(number))

    numbers = range(1, 33)
    direct = [ask(triton_url, number) for number in numbers]
    for _ in until_decided(gateway, "batch", len(numbers)):
        assert at_once(lambda number: ask(f"{gateway.url}/p/s", number), numbers) == direct
    assert "unbatch" not in actions_of(gateway, len(numbers))


def test_a_batch_too_large_for_the_model_is_split_and_nobody_notices(triton_url, serve):
    gateway = serve(one_stage("triton", 60_000, upstream={"urls": triton_url}, batch=BATCH | {"max_size": 16}))

    def ask(number):
        return infer(f"{gateway.url}/p/s", "slow", "INPUT", numpy.float32([[50, number]]))[0]

    for _ in until_decided(gateway, "unbatch", 32):
        assert at_once(ask, range(32)) == [[[100, 2 * number]] for number in range(32)]


@pytest.mark.parametrize(("width", "compression"), [(3, None), (3, "gzip"), (3, "deflate"), (500_000, None)])
def test_triton_accepts_the_rewritten_binary_request(triton_url, serve, width, compression):
    gateway = serve(one_stage("triton", 60_000, upstream={"urls": triton_url, "forward": ["priority", "timeout"]}))
    values = numpy.arange(width, dtype=numpy.float32).reshape(1, width)
    # Triton refuses a priority this large, so it passes only if the gateway has replaced it.
    options = {"request_compression_algorithm": compression, "priority": 2**70}
    with pytest.raises(InferenceServerException):
        infer(triton_url, "slow", "INPUT", values, **options)
    assert infer(f"{gateway.url}/p/s", "slow", "INPUT", values, **options)[0] == (2 * values).tolist()


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_batched_embeddings_equal_unbatched_ones(embedder_url, serve, encoding):
    gateway = serve(one_stage("openai", 60_000, upstream={"urls": embedder_url}, batch=BATCH))
    things = ["parcel", "refund", "invoice", "battery", "window", "violin", "harbour", "recipe", "planet", "doctor"]
    things += ["tractor", "poem", "river", "ticket"]
    texts = [
        [f"Tell me about the {thing}", f"No {thing}? None of that {thing}"][: 1 + n % 2]
        for n, thing in enumerate(things)
    ]

    def embedder(url):
        client = OpenAI(base_url=f"{url}/v1", api_key="none")
        options = {"encoding_format": "float"} if encoding == "float" else {}  # the SDK's default is base64
        return lambda text: [
            each.embedding for each in client.embeddings.create(model="smol", input=text, **options).data
        ]

    direct = numpy.concatenate(list(map(embedder(embedder_url), texts)))
    for _ in until_decided(gateway, "batch", len(texts)):
        batched = numpy.concatenate(at_once(embedder(f"{gateway.url}/p/s"), texts))
        # The server's own arithmetic differs a little with what else is in its batch.
        distances = numpy.linalg.norm(direct[:, None] - batched[None], axis=2)
        assert distances.diagonal().max() < 0.1 and distances.argmin(axis=1).tolist() == list(range(len(direct)))
    assert "unbatch" not in actions_of(gateway, len(texts))


def test_the_server_accepts_a_forwarded_priority(llm, serve):
    gateway = serve(one_stage("openai", 60_000, upstream={"urls": llm.url, "forward": "priority"}, priority="high"))
    client = OpenAI(base_url=f"{gateway.url}/p/s/v1", api_key="none")
    answer = client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert answer.choices[0].message.content


def test_shards_answer_as_one_collection_would(tmp_path_factory, serve):
    rng, whole = Random(1), QdrantClient(":memory:")

    def vector():
        return [rng.uniform(-1, 1) for _ in range(4)]

    settings = {distance.value: models.VectorParams(size=4, distance=distance) for distance in models.Distance}
    points = [
        models.PointStruct(id=n, vector={name: vector() for name in settings}, payload={"n": n}) for n in range(60)
    ]
    pair = [models.ContextPair(positive=vector(), negative=vector())]
    examples = {"positive": [vector(), vector()], "negative": [vector()]}
    queries = [
        vector(),
        *(
            models.RecommendQuery(recommend=models.RecommendInput(**examples, strategy=each))
            for each in models.RecommendStrategy
        ),
        models.DiscoverQuery(discover=models.DiscoverInput(target=vector(), context=pair)),
    ]
    asked = [
        models.QueryRequest(query=query, using=name, limit=7, offset=offset, with_payload=True)
        for query in queries
        for name in settings
        for offset in (None, 5)
    ]
    with contextlib.ExitStack() as cleanup:
        command = [sys.executable, RECIPES / "qdrant_front.py", "{port}"]
        urls = [cleanup.enter_context(server(tmp_path_factory.mktemp("shard"), "/", command)).url for _ in range(2)]
        for client, part in zip(
            [whole, *(QdrantClient(url=url) for url in urls)], (points, points[::2], points[1::2]), strict=True
        ):
            client.create_collection("c", settings)
            client.upsert("c", part)
        plan = one_stage("qdrant", 60_000)
        plan["upstreams"]["u"] = {"kind": "qdrant", "shards": [{"urls": url} for url in urls], "forward": "timeout"}
        merged = QdrantClient(url=f"{serve(plan).url}/p/s")
        found, expected = (
            [[point.payload["n"] for point in answer.points] for answer in client.query_batch_points("c", asked)]
            for client in (merged, whole)
        )
        assert found == expected and {len(each) for each in found} == {7}
        assert [point.id for point in merged.query_points("c", queries[0], using="Cosine", limit=7).points] == expected[
            0
        ]
