"""Errors and failures that come under a 200."""

import gzip

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import (
    CHAT,
    ENDING,
    STREAM,
    TOOLS,
    USAGE,
    Llm,
    answers,
    chunk,
    completion,
    streams,
    twin,
    words,
)

SORRY = [{"static": {"text": "Sorry."}}]
GUESS = {"ms_per_token": 10}
UNKNOWN = {"error": "No."}
SHAPES = {
    "vLLM": ({"error": {"message": "No.", "type": "BadRequestError", "code": 400}}, 400),
    "SGLang": ({"object": "error", "message": "No.", "code": 400}, 400),
    "llama-server": (b'error: {"code": 400, "message": "No."}\n\n', 400),
    "named event": (b'event: error\ndata: {"code": "404", "message": "No."}\n\n', 404),
    "plain body": (b'{"error": {"code": 400, "message": "No."}}', 400),
    "TGI": ({"error": "No.", "error_type": "validation"}, 422),
    "newer TGI": ({"error": {"message": "No.", "http_status_code": 422}}, 422),
    "Anthropic": ({"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}, 400),
}


def rig_for(handler, **stage):
    return Rig(one_stage("openai", 600, **stage), handler)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tokens_first", [False, True])
async def test_a_refusal_in_a_stream_has_its_status_and_opens_no_breaker(shape, tokens_first):
    event, status = SHAPES[shape]
    rig = rig_for(streams(*words("a") * tokens_first, event, *["[DONE]"] * (shape != "plain body")), fallback=SORRY)
    for _ in range(30):
        got = await rig.call(GENERATE, STREAM)
        assert got.status == (200 if tokens_first else status) and b"No." in got.body and b"[DONE]" not in got.body
    assert len(rig.seen) == 30 and rig.metric("breaker_open") == 0


@pytest.mark.parametrize("event", [UNKNOWN, *(event for event, status in SHAPES.values() if status != 404)], ids=str)
async def test_a_caller_that_did_not_stream_gets_the_servers_unstreamed_refusal(event):
    rig = rig_for(twin(streams(event), answers({"detail": "Too long."}, status=422)), tokens=GUESS)
    got = await rig.call(GENERATE, CHAT)
    assert (got.status, got.outcome, got.json, rig.seen[-1].json) == (422, "ok", {"detail": "Too long."}, CHAT)


@pytest.mark.parametrize("body", [CHAT, STREAM])
@pytest.mark.parametrize(
    "refusal",
    [
        streams(UNKNOWN),
        streams(SHAPES["TGI"][0]),
        streams(),
        streams("[DONE]"),
        streams({"error": {"code": 500}}),
        answers(UNKNOWN),
    ],
)
async def test_a_cap_that_is_refused_under_a_200_is_taken_back_and_the_cut_is_kept(body, refusal):
    rig = rig_for(lambda seen: (refusal if "max_tokens" in seen.json else Llm())(seen), tokens=GUESS)
    got = await rig.call(GENERATE, body)
    assert (got.finishes, rig.last_line["outcome"], len(rig.seen)) == (["length"], "partial", 2)


@pytest.mark.parametrize(("kind", "status"), [("overloaded", 429), ("overloaded_error", 503), ("generation", 424)])
async def test_an_overloaded_or_failing_server_is_not_asked_again(kind, status):
    rig = rig_for(streams({"error": "No.", "error_type": kind}), tokens=GUESS)
    assert ((await rig.call(GENERATE, CHAT)).status, len(rig.seen)) == (status, 1)


async def test_a_server_that_crashes_on_a_stream_is_asked_without_one():
    rig = rig_for(twin(answers(status=500), Llm(length=3)))
    assert [(await rig.call(GENERATE, CHAT)).words for _ in range(3)] == [3] * 3 and len(rig.seen) == 4


async def test_a_server_that_crashes_anyway_does_not_get_every_call_twice():
    rig = rig_for(answers(status=500))
    assert [(await rig.call(GENERATE, CHAT)).status for _ in range(5)] == [500] * 5 and len(rig.seen) == 6


@pytest.mark.parametrize("body", [CHAT, STREAM, CHAT | {"tools": TOOLS}])
@pytest.mark.parametrize("reason", ["abort", "error", "CANCELLED"])
async def test_an_answer_that_the_server_gave_up_on_is_a_failure_and_is_not_stored(body, reason):
    aborted = twin(
        streams(*words("Calm ", "s", finish=None), *words("e", finish=reason), USAGE, "[DONE]"),
        answers(completion("Calm", reason)),
    )
    rig = rig_for(aborted, cache={"ttl_s": 60})
    got = await rig.call(GENERATE, body)
    assert (got.status, rig.last_line["outcome"]) == (200 if body is STREAM else 502, "error")
    assert body is not STREAM or (got.text == "Calm se" and reason in got.events[-1]["error"]["message"])
    rig.upstream.handler = twin(streams(*words("Calm sea"), *ENDING), answers(completion("Calm sea")))
    assert (await rig.call(GENERATE, body)).text == "Calm sea"


@pytest.mark.parametrize(
    ("route", "answer"),
    [
        ("v1/responses", {"status": "failed", "output": []}),
        ("v1/responses", {"status": "incomplete", "incomplete_details": {"reason": "abort"}, "output": []}),
        ("v1/messages", {"content": [], "stop_reason": "abort"}),
        ("v1/completions", {"choices": [{"text": "x" * (2 << 20), "finish_reason": "abort"}]}),
    ],
)
async def test_that_holds_on_every_api_and_at_any_size(route, answer):
    assert (
        await rig_for(answers(answer), partial=False, fallback=SORRY).call(f"/p/s/{route}", CHAT)
    ).outcome == "static"


@pytest.mark.parametrize(
    "answer", [b"", b"\n", b"<html>", UNKNOWN, {"detail": "No."}, {"object": "error", "message": "No."}]
)
@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("openai", "v1/chat/completions"),
        ("openai", "v1/embeddings"),
        ("triton", "v2/models/m/infer"),
        ("qdrant", "collections/c/points/query"),
    ],
)
async def test_an_error_or_nothing_for_a_body_is_a_failure(kind, route, answer):
    rig = Rig(one_stage(kind, 600, cache={"ttl_s": 60}), answers(answer))
    got = [await rig.call(f"/p/s/{route}", CHAT) for _ in range(2)]
    assert [(each.status, each.outcome) for each in got] == [(502, "error")] * 2


@pytest.mark.parametrize(
    ("kind", "route", "answer"),
    [("http", "x", UNKNOWN), ("openai", "v1/audio/transcriptions", b""), ("openai", "v1/embeddings", {"error": None})],
)
async def test_where_that_may_be_the_answer_it_passes(kind, route, answer):
    got = await Rig(one_stage(kind, 600), answers(answer)).call(f"/p/s/{route}", {})
    assert (got.status, got.outcome) == (200, "ok")


@pytest.mark.parametrize("handler", [answers(UNKNOWN), answers(completion("a", "abort")), streams(chunk({}, "abort"))])
async def test_observe_mode_passes_a_failure_on_and_counts_it_as_one(handler):
    rig = rig_for(handler, mode="observe")
    assert ((await rig.call(GENERATE, CHAT)).status, rig.last_line["outcome"]) == (200, "error")


async def test_a_compressed_error_and_an_empty_triton_stream_are_failures_too():
    async def compressed(seen):
        seen.send(gzip.compress(b'{"error": "No."}'), content_encoding="gzip")

    assert (await rig_for(compressed).call("/p/s/v1/embeddings", {})).outcome == "error"
    rig = Rig(one_stage("triton", 600, fallback=SORRY), streams())
    assert (await rig.call("/p/s/v2/models/m/generate_stream", {})).outcome == "static"


async def test_a_stop_string_is_not_taken_for_a_finish_reason():
    answer = {"choices": [{"text": "x" * (2 << 20), "finish_reason": "stop", "stop_reason": "Error"}]}
    assert (await rig_for(answers(answer), partial=False).call("/p/s/v1/completions", {})).json == answer


@pytest.mark.parametrize("answer", [{}, {"choices": []}, {"oops": 1}])
async def test_a_generated_answer_that_says_nothing_known_passes_but_is_not_stored(answer):
    rig = rig_for(answers(answer), partial=False, cache={"ttl_s": 60})
    assert [(await rig.call(GENERATE, CHAT)).json for _ in range(2)] == [answer] * 2 and len(rig.seen) == 2
