from random import Random

import pytest
from fastapi.testclient import TestClient

from gateway.lab.answers import compose
from gateway.lab.engine import Speed
from gateway.lab.llm import llm_app
from gateway.lab.randomness import Chance, Latency
from gateway.protocols.generation.endings import ending


def test_an_answer_has_its_length_and_ends_where_a_reader_would():
    texts = []
    for length in range(1, 401):
        tokens = compose(length, Random(length))
        texts.append(text := "".join(tokens))
        assert len(tokens) == len(text.split()) == length and ending(text)[:2] == (len(text), "")
    assert all(any(mark in text for text in texts[:48]) for mark in ("\n1. ", "\n- ", "```python"))


@pytest.mark.sockets
def test_a_last_assistant_message_is_continued():
    app = llm_app(Speed(Latency(0.01, 0, (0, 0)), 0, 0), 48, Chance(1, "llm"))
    question = {"role": "user", "content": "Where is it?"}

    def ask(*messages, **more):
        body = {"messages": [question, *messages], **more}
        choice = client.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "1"}).json()["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]

    with TestClient(app) as client:
        start, reason = ask(max_tokens=9)
        rest, _ = ask({"role": "assistant", "content": start}, continue_final_message=True)
        assert reason == "length" and ask() == (start + rest, "stop")
