"""Only a call that is known to be safe may ever be sent twice."""

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers


@pytest.mark.parametrize(
    ("kind", "request_line", "body", "repeatable"),
    [
        ("openai", "POST /v1/embeddings", {}, True),
        ("openai", "POST /v1/responses", {}, True),
        ("openai", "POST /v1/responses", {"previous_response_id": "r"}, False),
        ("openai", "POST /v1/something_new", {}, False),
        ("triton", "POST /v2/models/m/infer", {}, True),
        ("triton", "POST /v2/models/m/infer", {"inputs": [{"parameters": {"shared_memory_region": "r"}}]}, False),
        ("qdrant", "POST /collections/c/points", {}, True),
        ("qdrant", "PUT /collections/c/points", {}, False),
        ("qdrant", "POST /collections/c/points/delete", {}, False),
        ("http", "GET /orders", b"", True),
        ("http", "POST /orders", {}, False),
        ("http", "POST /orders/search", {}, True),
    ],
)
async def test_which_calls_are_repeatable(kind, request_line, body, repeatable):
    method, path = request_line.split()
    rig = Rig(one_stage(kind, 100, idempotent=["*/search"]), answers())
    await rig.call("/p/s" + path, body, method=method)
    assert rig.seen[0].request.repeatable is repeatable
