"""Answers a question from a few passages: Qdrant finds them, an LLM writes, and a Triton model checks.

The lines marked `gateway:` are all that differ from calling the three servers directly.
"""

import os
import sys
import uuid
import zlib

import numpy
import tritonclient.http as triton
from openai import OpenAI
from qdrant_client import QdrantClient, models
from qdrant_client.context_headers import headers

GATEWAY = os.environ.get("GATEWAY_ADDRESS", "127.0.0.1:8700")

qdrant = QdrantClient(url=f"http://{GATEWAY}/rag/retrieval")  # gateway: base URL
llm = OpenAI(base_url=f"http://{GATEWAY}/rag/generation/v1", api_key="none")  # gateway: base URL
safety = triton.InferenceServerClient(f"{GATEWAY}/rag/safety")  # gateway: base URL

PASSAGES = [
    "Orders leave the warehouse within two working days.",
    "An unopened item can be returned for thirty days.",
    "The warranty covers parts and labour for two years.",
]
DIMENSIONS = 256


def embed(text: str) -> list[float]:
    """Counts words, so that the example needs no embedding model."""
    slots = [zlib.crc32(word.strip(".,?").encode()) % DIMENSIONS for word in text.lower().split()]
    return [float(slots.count(slot)) for slot in range(DIMENSIONS)]


def index_passages() -> None:
    if not qdrant.collection_exists("docs"):
        qdrant.create_collection("docs", models.VectorParams(size=DIMENSIONS, distance=models.Distance.COSINE))
        points = [
            models.PointStruct(id=n, vector=embed(text), payload={"text": text}) for n, text in enumerate(PASSAGES)
        ]
        qdrant.upsert("docs", points)


def answer(question: str, model: str) -> str:
    run = {"X-Budget-Id": uuid.uuid4().hex}  # gateway: one id for all of this question's calls

    with headers(run):  # gateway: the id
        points = qdrant.query_points("docs", embed(question), limit=1).points
    context = " ".join(point.payload["text"] for point in points)

    completion = llm.chat.completions.create(
        model=model,
        messages=[{"role": "system", "content": context}, {"role": "user", "content": question}],
        temperature=0,
        max_tokens=100,
        extra_headers=run,  # gateway: the id
    )
    text = completion.choices[0].message.content

    tensor = triton.InferInput("TEXT", [1, 1], "BYTES")  # a batch of one
    tensor.set_data_from_numpy(numpy.array([[text.encode()]], dtype=object))
    risk = safety.infer("safety", [tensor], headers=run).as_numpy("RISK").item()  # gateway: the id
    return f"{text}\n\nSource: {context or 'none found in time'}" if risk < 0.5 else "I cannot help with that."


if __name__ == "__main__":
    index_passages()
    print(answer(" ".join(sys.argv[1:]) or "How long is the warranty?", llm.models.list().data[0].id))
