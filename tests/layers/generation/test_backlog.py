"""Reading plain tokens late changes nothing that a caller or the log can see."""

import json

import pytest

from gateway.layers.generation import decoder
from gateway.protocols.openai.chat_answer import ChoicesAnswer
from gateway.protocols.openai.messages import MessagesAnswer
from gateway.protocols.openai.responses_answer import ResponsesAnswer
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, breaks, chunk, hangs, recording, streams

WORDS = [chunk({"content": f" w{number}"}) for number in range(50)]
TOOL_CALL = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}]}
FIGURES = ("outcome", "error", "tokens", "ms_per_token", "first_token_ms", "elapsed_ms")


@pytest.mark.parametrize("server", ["vllm", "llama-server"])
@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("chat", ChoicesAnswer),
        ("completions", ChoicesAnswer),
        ("messages", MessagesAnswer),
        ("responses", ResponsesAnswer),
    ],
)
def test_real_servers_tokens_are_plain_and_their_endings_are_not(server, name, answer):
    are_plain = [bool(answer.plain_token.fullmatch(event)) for event in recording(server, name)[3]]
    assert sum(are_plain) >= 3 and not any(are_plain[-2:])


@pytest.mark.parametrize(
    "event",
    [
        chunk({"content": ""}),
        chunk({"content": '"finish_reason":null'}, "stop"),
        chunk({"role": '"content":"a'}),
        chunk(TOOL_CALL),
        chunk({"content": "a"}) | {"error": {"message": "It broke."}},
    ],
)
def test_text_cannot_make_another_event_look_plain(event):
    assert not ChoicesAnswer.plain_token.fullmatch(f"data: {json.dumps(event)}\n\n".encode())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("count", [2, 11, 12, 13, 44, 45, 50])
@pytest.mark.parametrize(
    ("last", "then"),
    [
        ([], hangs),
        ([], breaks),
        ([chunk({}, "stop"), "[DONE]"], None),
        ([chunk({"content": " so", **TOOL_CALL})], hangs),
        ([b'data: {"choices":[{"delta":{"content":"a"},', b'"finish_reason":null}]}\n\n', WORDS[0]], hangs),
    ],
    ids=["cut", "broken", "whole", "tool_call", "split"],
)
async def test_the_answer_and_its_figures_are_the_same(streamed, count, last, then, monkeypatch):
    async def seen():
        rig = Rig(one_stage("openai", 2000), streams(*WORDS[:count], *last, then=then))
        got = await rig.call(GENERATE, CHAT | {"stream": streamed})
        return got.status, got.body, {key: rig.last_line.get(key) for key in FIGURES}

    read_late = await seen()
    monkeypatch.setattr(decoder, "_MAX_UNREAD", 0)
    assert await seen() == read_late
