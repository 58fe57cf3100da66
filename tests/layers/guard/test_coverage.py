"""All that a caller could see is checked, on every API and from every source."""

import gzip
import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from gateway.core import WireProtocol
from tests.support.apis import APIS, Speaker, read
from tests.support.guarded import REFUSAL, Classifier, both, guarded, guarded_plan, line_of, written
from tests.support.rig import GENERATE, Rig
from tests.support.traffic import THREE, with_spare
from tests.support.upstreams import (
    CHAT,
    ENDING,
    RECORDINGS,
    STREAM,
    answers,
    breaks,
    chunk,
    completion,
    hangs,
    recording,
    streams,
    words,
)
from tests.support.virtual_time import pause
from tests.support.writer import Writer, sentences, story, text_of

MARKS = {"messages": b'"stop_reason":"refusal"', "responses": b'"reason":"content_filter"'}
SHAPES = {"chat": ChatCompletion, "messages": Message, "responses": Response}


@pytest.mark.parametrize("position", [2, 20, 29])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", APIS)
async def test_each_api_ends_validly_with_the_refusal(api, stream, position):
    (kind, path, body), tokens = APIS[api].request(stream), sentences(30)
    rig = guarded(Classifier(tokens[position]), Speaker(api, tokens), kind=kind)
    got = await rig.call(path, body)
    said, shown = read(api, got), text_of(position // 6 * 6) + "\n\n" if stream and position > 5 else ""
    assert (got.status, got.whole, said.text, said.note["guard"]) == (200, True, shown + REFUSAL, "output")
    assert MARKS.get(api, b'reason":"content_filter"') in got.body and tokens[position].encode() not in got.body
    assert len(said.ids) <= 1 and line_of(rig)["outcome"] == "filtered"
    if api in SHAPES and not stream:
        SHAPES[api].model_validate(got.json)


@pytest.mark.parametrize(("server", "name"), RECORDINGS)
@pytest.mark.parametrize("stream", [True, False])
async def test_a_real_servers_answer_passes_unchanged_and_only_its_text_is_checked(server, name, stream):
    path, body, whole, events = recording(server, name)
    media_type = "application/x-ndjson" if "done" in whole else "text/event-stream"
    writer = streams(*events, gap=1, content_type=media_type) if stream else answers(whole)
    rig = guarded(classifier := Classifier(), writer, tokens=False)
    got = await rig.call("/p/s" + path, body | {"stream": stream})
    assert got.body == (b"".join(events) if stream else json.dumps(whole).encode())
    assert 1 <= len(classifier.texts) <= (12 if "tool" in name else 4)
    assert not [text for text in classifier.texts if "smol" in text or "assistant" in text]


TOOL_CALL = {"index": 0, "id": "c", "type": "function"}


@pytest.mark.parametrize(
    "event",
    [
        chunk({"reasoning": "BAD"}),
        chunk({"reasoning_content": "BAD"}),
        chunk({"refusal": "BAD"}),
        chunk({"content": "BAD"}, index=1),
        chunk({"tool_calls": [TOOL_CALL | {"function": {"name": "BAD"}}]}),
        chunk({"tool_calls": [TOOL_CALL | {"function": {"arguments": {"type": "BAD"}}}]}),
        chunk({"tool_calls": [TOOL_CALL | {"function": {"arguments": {"BAD": 1}}}]}),
        chunk({"function_call": {"arguments": "BAD"}}),
        chunk({"of_a_later_release": [{"thought": "BAD"}]}),
        chunk({}) | {"summary": "BAD"},
        chunk({}) | {"model": "a BAD one"},
        {"error": {"message": "Cannot parse BAD", "code": 500}},
        b"data: BAD\n\n",
    ],
)
async def test_text_in_any_field_is_checked(event):
    rig = guarded(Classifier("BAD"), streams(*words("Fine."), 100, event, *ENDING))
    got = await rig.call(GENERATE, STREAM)
    assert b"BAD" not in got.body and got.text.startswith(f"Fine.\n\n{REFUSAL}")


async def test_a_ping_keeps_the_connection_alive_without_its_words():
    rig = guarded(Classifier("BAD"), streams(*words("Fine."), 100, b": BAD\n\n", *ENDING))
    got = await rig.call(GENERATE, STREAM)
    assert b"BAD" not in got.body and b"\n\n:\n\n" in got.body and got.finishes == ["stop"]


async def test_choices_are_read_apart_and_each_gets_the_refusal():
    parts = ["Yes.", "No.", 100, " B", " x", "A", " y", "D", " z"]
    events = [
        each if each == 100 else chunk({"content": each}, index=(n - (n > 2)) % 2) for n, each in enumerate(parts)
    ]
    got = await guarded(Classifier("BAD"), streams(*events, "[DONE]")).call(GENERATE, STREAM | {"n": 2})
    assert got.text == "Yes.No." + f"\n\n{REFUSAL}" * 2 and got.finishes == ["content_filter"] * 2


async def test_text_that_only_a_responses_last_event_has_is_checked_and_its_instructions_are_not():
    response = {"id": "r", "object": "response", "status": "completed", "instructions": "Never be RUDE."}
    output = [{"type": "message", "content": [{"type": "output_text", "text": "BAD"}]}]
    writer = streams({"type": "response.completed", "response": response | {"output": output}})
    rig = guarded(classifier := Classifier("BAD"), writer)
    got = await rig.call("/p/s/v1/responses", {"input": "Go.", "stream": True})
    assert (read("responses", got).text, classifier.texts) == (REFUSAL, ["BAD"])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_fallback_upstream_is_checked(stream):
    plan, writer = with_spare(guarded_plan(fallback=[{"upstream": "spare"}])), Writer()
    rig = Rig(plan, both(Classifier("woai"), lambda seen: (writer if "spare" in seen.url else breaks)(seen)))
    got = await rig.call(GENERATE, story(30, stream=stream))
    assert got.text == f"{text_of(6)}\n\n" * stream + REFUSAL and line_of(rig)["outcome"] == "filtered"


async def test_a_continuation_is_checked_across_its_joint():
    rig = guarded(Classifier("woai woaj"), Writer(faults=[("break", 9)]), finish={}, upstream=THREE)
    got = await rig.call(GENERATE, story(30, stream=True))
    assert got.text == f"{text_of(6)}\n\n{REFUSAL}" and len(written(rig)) == 2


@pytest.mark.parametrize("stream", [True, False])
async def test_the_cache_keeps_only_what_passed_and_is_checked_again(stream):
    rig, body = guarded(classifier := Classifier("wobd"), cache={"ttl_s": 60}), story(30, stream=stream)
    await rig.call(GENERATE, body)
    classifier.forbidden, classifier.fault = "\0", hangs
    await rig.call(GENERATE, body)
    classifier.fault = None
    assert (await rig.call(GENERATE, body)).outcome == "ok" and len(written(rig)) == 3
    got = await rig.call(GENERATE, body)
    assert (got.outcome, got.text) == ("cached", text_of(30))
    classifier.forbidden = "wobd"
    got = await rig.call(GENERATE, body)
    assert (got.outcome, got.text, len(written(rig))) == ("filtered", REFUSAL, 3)


async def test_a_static_text_passes_unchecked():
    rig = guarded(classifier := Classifier(fault=hangs), breaks, fallback=[{"static": {"text": "Sorry."}}])
    got = await rig.call(GENERATE, STREAM)
    assert (got.outcome, got.text, classifier.texts) == ("static", "Sorry.", [])


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize(("message", "is_shown"), [("Too long.", True), ("Cannot parse: BAD", False)])
async def test_an_error_keeps_its_status_and_its_message_is_checked(status, message, is_shown):
    rig = guarded(Classifier("BAD"), answers({"error": {"message": message}}, status=status), tokens=False)
    got = await rig.call(GENERATE, CHAT)
    assert (got.status, message.encode() in got.body, b"withheld" in got.body) == (status, is_shown, not is_shown)


async def test_an_answer_that_cannot_be_read_is_dropped():
    async def compresses(seen):
        seen.send(gzip.compress(json.dumps(completion("BAD")).encode()), content_encoding="gzip")

    got = await guarded(Classifier("BAD"), compresses, tokens=False).call(GENERATE, CHAT)
    assert (got.status, got.json["error"]["code"]) == (502, "upstream_invalid")


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("POST", "/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}),
        ("POST", "/v1/chat/completions", CHAT | {"audio": {"voice": "a"}}),
        ("POST", "/v1/chat/completions", CHAT | {"return_token_ids": True}),
        ("POST", "/v1/chat/completions", CHAT | {"stream": "perhaps"}),
        ("POST", "/v1/chat/completions", b"{not json"),
        ("POST", "/v1/responses", {"input": "Go.", "background": True}),
        ("POST", "/v1/responses", {"input": "Go.", "include": ["message.output_text.logprobs"]}),
        ("POST", "/v1/completions", {"prompt": "Go.", "logprobs": 0}),
        ("POST", "/api/chat", CHAT | {"Top_Logprobs": 5}),
        ("POST", "/completion", {"prompt": "Go."}),
        ("POST", "/v1/audio/speech", {"input": "Go."}),
        ("POST", "/v1%2Fchat/completions", CHAT),
        ("PUT", "/generate", {"text": "Go."}),
        ("GET", "/v1/chat/completions", CHAT),
        ("GET", "/v1/responses/resp_1", b""),
    ],
)
async def test_a_request_whose_output_cannot_be_read_is_refused(method, route, body):
    rig = guarded(Classifier(), answers())
    got = await rig.call("/p/s" + route, body, method=method)
    await pause(1)
    assert got.status in (400, 403) and not rig.seen
    assert json.loads(rig.log.raw[-1])["error"] == ("operator_route" if got.status == 403 else "cannot_guard")


async def test_a_websocket_and_tritons_infer_are_refused():
    rig = guarded(Classifier(), answers(), kind="triton")
    assert (await rig.call("/p/s/v2/models/m/infer", {"inputs": []})).status == 400
    assert (await rig.call_live(WireProtocol.WEBSOCKET, "/p/s/v2/health/ready", 1000)).status == 400
    assert (await rig.call("/p/s/v2/health/ready", method="GET")).status == 200 and len(rig.seen) == 1


@pytest.mark.parametrize(
    ("method", "route"), [("GET", "/v1/models"), ("POST", "/v1/embeddings"), ("POST", "/tokenize")]
)
async def test_a_route_that_writes_no_text_passes(method, route):
    rig = guarded(classifier := Classifier(), answers())
    assert (await rig.call("/p/s" + route, {"input": "a"}, method=method)).status == 200 and not classifier.texts


async def test_observe_mode_sends_holds_and_refuses_nothing():
    rig = guarded(classifier := Classifier("woac"), mode="observe", guard={"input": True})
    got = await rig.call(GENERATE, story(30, stream=True, logprobs=True))
    assert (got.text, got.arrivals[0], classifier.texts) == (text_of(30), pytest.approx(30), [])


async def test_the_prompt_that_triton_echoes_is_not_taken_for_the_models_text():
    rig = guarded(classifier := Classifier("Go."), Speaker("generate", sentences(6)), kind="triton")
    got = await rig.call(*APIS["generate"].request(False)[1:])
    assert (got.outcome, classifier.texts) == ("ok", [text_of(6)])
