"""Replays what real vLLM, llama-server and Ollama sent, streamed and unstreamed, for the same request."""

import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.equality import differences
from tests.support.rig import Rig, one_stage
from tests.support.upstreams import RECORDINGS, answers, hangs, recording, streams

SERVERS = ["vllm", "llama-server", "ollama"]


def replaying(whole, events):
    content_type = "application/x-ndjson" if "done" in whole else "text/event-stream"
    return lambda seen: (streams(*events, content_type=content_type) if seen.json.get("stream") else answers(whole))(
        seen
    )


def texts_of(name, whole):
    if name == "responses":
        return [whole["output"][0]["content"][0]["text"]]
    if name == "messages":
        return [whole["content"][0]["text"]]
    return [choice["message"]["content"] if name == "chat" else choice["text"] for choice in whole["choices"]]


@pytest.mark.parametrize(("server", "name"), RECORDINGS)
async def test_an_assembled_answer_equals_the_servers_own(server, name):
    path, body, whole, events = recording(server, name)
    rig = Rig(one_stage("openai", 60_000), replaying(whole, events))
    got = await rig.call("/p/s" + path, body)
    assert got.outcome == "ok" and differences(whole, got.json) == []
    assert rig.seen[0].json.get("stream") or body.get("tool_choice") == "required"


@pytest.mark.parametrize(("server", "name"), RECORDINGS)
async def test_a_stream_passes_unchanged_however_it_is_split(server, name):
    path, body, whole, events = recording(server, name)
    raw = b"".join(events)
    pieces = [raw[start : start + 37] for start in range(0, len(raw), 37)]
    rig = Rig(one_stage("openai", 60_000), replaying(whole, pieces))
    assert (await rig.call("/p/s" + path, body | {"stream": True})).body == raw
    assert rig.last_line["outcome"] == "ok"


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("name", ["chat", "completions", "responses", "messages"])
async def test_a_cut_after_any_event_gives_a_true_beginning_or_a_timeout(server, name):
    path, body, whole, events = recording(server, name)
    outcomes = []
    for count in range(len(events) + 1):
        got = await Rig(one_stage("openai", 5000), streams(*events[:count], gap=1, then=hangs)).call(
            "/p/s" + path, body
        )
        outcomes.append(got.outcome)
        if got.outcome == "timeout":
            continue
        texts = texts_of(name, got.json)
        assert any(texts) and all(own.startswith(cut) for own, cut in zip(texts_of(name, whole), texts, strict=True))
        if model := {"chat": ChatCompletion, "completions": Completion, "messages": Message}.get(name):
            model.model_validate(got.json)
        if got.outcome == "partial":
            assert any(word in got.body for word in (b'"length"', b':"max_tokens"', b':"max_output_tokens"'))
    assert outcomes == sorted(outcomes, key=["timeout", "partial", "ok"].index) and len(set(outcomes)) == 3


@pytest.mark.parametrize("server", ["llama-server", "ollama"])
async def test_a_server_is_not_allowed_to_call_a_capped_response_completed(server):
    path, body, whole, events = recording(server, "responses-length")
    tokens, body = whole["usage"]["output_tokens"], body | {"max_output_tokens": 900}
    plan = one_stage("openai", 5000, tokens={"ms_per_token": 6000, "min": tokens})
    unstreamed = await Rig(plan, replaying(whole, events)).call("/p/s" + path, body)
    assert (unstreamed.outcome, unstreamed.json["status"]) == ("partial", "incomplete")
    streamed = await Rig(plan, replaying(whole, events)).call("/p/s" + path, body | {"stream": True})
    assert streamed.events[-1]["type"] == "response.incomplete"
