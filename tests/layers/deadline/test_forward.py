import gzip
import json

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.tensors import framed, unframed
from tests.support.upstreams import CHAT, Llm, answers

INFER = "/p/s/v2/models/m/infer"
LARGE = "x" * (1 << 20)


def forwarding(kind, fields, handler=None, budget_ms=500, **stage):
    return Rig(one_stage(kind, budget_ms, upstream={"forward": fields}, **stage), handler or answers())


@pytest.mark.parametrize(
    ("planned", "asked", "number"), [("high", None, -1), ("high", "low", 1), ("normal", "high", 0)]
)
async def test_vllm_gets_the_plans_priority_and_not_the_callers(planned, asked, number):
    rig = forwarding("openai", "priority", Llm(length=3), priority=planned)
    headers = {"x-vllm-priority": "-99", "x-budget-priority": asked}
    assert (await rig.call(GENERATE, CHAT | {"priority": -99}, headers=headers)).words == 3
    assert (rig.seen[0].json["priority"], rig.seen[0].header("x-vllm-priority")) == (number, str(number))


@pytest.mark.parametrize(
    "body",
    [
        {"input": LARGE, "priority": -9},
        b'{"input": "x", "n": NaN, "pri\\u006Frity" : -9}',
        json.dumps({"input": "x", "priority": -9}).encode("utf-16"),
    ],
    ids=["large", "strange", "utf-16"],
)
async def test_the_callers_priority_is_replaced_in_any_body_that_the_server_would_read(body):
    rig = forwarding("openai", "priority")
    await rig.call("/p/s/v1/embeddings", body)
    assert rig.seen[0].json["priority"] == 0 and b"-9" not in rig.seen[0].body


@pytest.mark.parametrize(("body", "headers"), [(b'{"priority": -9,}', {}), (b"opaque", {"content-encoding": "zstd"})])
async def test_a_priority_that_cannot_be_replaced_is_refused(body, headers):
    rig = forwarding("openai", "priority")
    got = await rig.call("/p/s/v1/embeddings", body, headers=headers)
    assert (got.status, got.json["error"]["code"]) == (400, "priority_not_editable") and not rig.seen


async def test_a_malformed_request_with_no_priority_passes_and_says_that_it_was_not_edited():
    rig, body = forwarding("openai", "priority"), b'{"tool": {"priority": {}},}'
    got = await rig.call("/p/s/v1/embeddings", body)
    assert rig.seen[0].body == body and "not_forwarded" in got.header("x-budget-decisions")


@pytest.mark.parametrize("tensor", [b"", b'\x00"priority": 1}', b"\x01" * (2 << 20)], ids=["json", "binary", "large"])
async def test_triton_gets_priority_and_timeout_and_its_tensors_untouched(tensor):
    rig = forwarding("triton", ["priority", "timeout"], priority="low")
    head = {"inputs": [], "parameters": {"priority": 1, "timeout": 0, "binary_data_output": True}}
    body, headers = framed(head, tensor) if tensor else (head, {})
    await rig.call(INFER, body, headers=headers)
    sent, binary = unframed(rig.seen[0])
    assert sent["parameters"] == {"priority": 3, "timeout": pytest.approx(496_000, abs=2), "binary_data_output": True}
    assert binary == tensor


async def test_a_compressed_triton_request_is_edited_and_a_shorter_timeout_is_kept():
    rig = forwarding("triton", ["priority", "timeout"])
    body, headers = framed({"inputs": [], "parameters": {"priority": 1, "timeout": 7}}, b"abcd")
    await rig.call(INFER, gzip.compress(body), headers=headers | {"content-encoding": "gzip"})
    assert unframed(rig.seen[0]) == ({"inputs": [], "parameters": {"priority": 2, "timeout": 7}}, b"abcd")
    assert rig.seen[0].header("content-encoding") is None
    hidden = gzip.compress(json.dumps({"inputs": LARGE, "parameters": {"priority": 1}}).encode())
    await rig.call(INFER, hidden, headers={"content-encoding": "gzip"})
    assert (rig.seen[1].json["inputs"], rig.seen[1].json["parameters"]["priority"]) == (LARGE, 2)


async def test_a_sequence_gets_no_timeout_and_generate_gets_neither():
    rig = forwarding("triton", ["priority", "timeout"], tokens=False)
    await rig.call(INFER, {"parameters": {"sequence_id": 4}})
    await rig.call("/p/s/v2/models/m/generate", {"text_input": "Hi"})
    assert [seen.json.get("parameters") for seen in rig.seen] == [{"sequence_id": 4, "priority": 2}, None]


@pytest.mark.parametrize(
    ("query", "sent"),
    [
        ("", "timeout=3"),
        ("?a=%20&timeout=60", "a=%20&timeout=3"),
        ("?timeout=1", "timeout=1"),
        ("?timeout=x", "timeout=3"),
    ],
)
async def test_qdrant_gets_whole_seconds(query, sent):
    rig = forwarding("qdrant", "timeout", budget_ms=2500)
    await rig.call(f"/p/s/collections/c/points/query{query}", {})
    assert rig.seen[0].request.query == sent
