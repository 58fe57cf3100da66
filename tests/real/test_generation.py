"""The OpenAI and Anthropic SDKs against a real server with SmolLM2-135M-Instruct. Run with -s for the figures."""

import re
import time

import anthropic
import httpx
import openai
import pytest

from tests.support.equality import differences
from tests.support.rig import one_stage

QUESTION = "What is the capital of France? Answer in one sentence."
MESSAGES = [{"role": "user", "content": QUESTION}]
STORY = [{"role": "user", "content": "Tell me a very long story about a lighthouse."}]
ENDLESS = {"model": "smol", "messages": STORY, "max_tokens": 1900, "temperature": 0, "extra_body": {"ignore_eos": True}}
SLACK_S = 1.0  # for a busy machine


def plan_for(llm, budget_ms, **stage):
    return one_stage("openai", budget_ms, upstream={"urls": f"{llm.url}/v1"}, **stage)


def sdk(base_url):
    return openai.OpenAI(base_url=f"{base_url}/v1", api_key="none")


def seconds_until_idle(llm):
    began = time.monotonic()
    while time.monotonic() - began < 5:
        page = httpx.get(f"{llm.url}/metrics", trust_env=False).text
        if float(re.search(rf"^{llm.running_metric}\S* (\S+)", page, re.MULTILINE)[1]) == 0:
            return time.monotonic() - began
        time.sleep(0.02)
    raise AssertionError("The server went on generating.")


def test_the_prompt_needs_more_than_ten_seconds_directly(llm):
    began = time.monotonic()
    with sdk(llm.url).chat.completions.create(**ENDLESS, stream=True) as stream:
        assert any(time.monotonic() - began > 10 for _ in stream)
    seconds_until_idle(llm)


@pytest.mark.parametrize("streamed", [False, True])
def test_that_prompt_comes_back_inside_two_seconds_and_the_server_stops(llm, serve, streamed):
    gateway = serve(plan_for(llm, 2000))
    client = sdk(f"{gateway.url}/p/s")
    assert [model.id for model in client.models.list()] == ["smol"]
    for count in range(1, 4):  # the first is only cut; then the pace is known
        began, completion = time.monotonic(), client.chat.completions.create(**ENDLESS, stream=streamed)
        choices = [chunk.choices[0] for chunk in completion] if streamed else completion.choices
        took_s = time.monotonic() - began
        text = "".join((choice.delta if streamed else choice.message).content or "" for choice in choices)
        idle_s, line = seconds_until_idle(llm), gateway.logged("call", count)[-1]
        print(
            f"\n{llm.name}, stream={streamed}: {took_s * 1000:.0f} ms in the SDK, {line['elapsed_ms']:.1f} ms in the "
            f"gateway, {line['tokens']} tokens, cap {line.get('token_cap')}, idle {idle_s * 1000:.0f} ms later"
        )
        assert text.strip() and choices[-1].finish_reason == "length" and took_s < 2 + SLACK_S
        assert line["outcome"] == "partial"
    assert "token_cap" not in gateway.logged("call", 3)[0]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": MESSAGES, "max_tokens": 12}),
        ("completions", {"prompt": "The capital of France is", "max_tokens": 5}),
        ("responses", {"input": QUESTION, "max_output_tokens": 12}),
        ("messages", {"messages": MESSAGES, "max_tokens": 12}),
    ],
)
def test_an_assembled_answer_equals_the_direct_one(llm, serve, route, body):
    gateway, body = serve(plan_for(llm, 60_000)), body | {"model": "smol", "temperature": 0}
    # The first call fills the prompt cache, which the usage figures show.
    _, direct, fronted = (
        httpx.post(f"{url}/v1/{route}", json=body, trust_env=False, timeout=90)
        for url in (llm.url, llm.url, f"{gateway.url}/p/s")
    )
    assert (direct.status_code, fronted.headers["x-budget-outcome"]) == (200, "ok")
    assert differences(direct.json(), fronted.json()) == []
    assert "first_token_ms" in gateway.logged("call", 1)[0], "it was not streamed from the server"


def test_the_other_apis_are_shortened_validly(llm, serve):
    url = serve(plan_for(llm, 60_000, tokens={"ms_per_token": 60_000, "min": 4})).url + "/p/s"
    response = sdk(url).responses.create(model="smol", input=STORY, temperature=0)
    assert response.output_text and response.incomplete_details.reason == "max_output_tokens"
    hurried = {"X-Remaining-Budget-Ms": "3000"}
    endless = {"model": "smol", "max_tokens": 1900, "extra_headers": hurried, "extra_body": {"ignore_eos": True}}
    completion = sdk(url).completions.create(prompt="Once upon a time", **endless)
    assert completion.choices[0].text and completion.choices[0].finish_reason == "length"
    counting = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4, 5, 6, 7, 8, 9,"}]
    endless["extra_body"] |= {"temperature": 0}
    messages = counting if llm.name == "llama-server" else STORY
    with anthropic.Anthropic(base_url=url, api_key="none").messages.stream(messages=messages, **endless) as stream:
        message = stream.get_final_message()
    assert message.content[0].text and message.stop_reason == "max_tokens"
    seconds_until_idle(llm)


def test_a_cap_beyond_the_context_does_not_break_a_request(llm, serve):
    gateway = serve(plan_for(llm, 60_000, tokens={"ms_per_token": 1}))
    completion = sdk(f"{gateway.url}/p/s").chat.completions.create(model="smol", messages=MESSAGES, temperature=0)
    assert "Paris" in completion.choices[0].message.content and completion.choices[0].finish_reason == "stop"


def test_the_servers_own_refusal_reaches_the_sdk(llm, serve):
    too_long = [{"role": "user", "content": "word " * 3000}]
    with pytest.raises(openai.BadRequestError, match="context"):
        sdk(serve(plan_for(llm, 60_000)).url + "/p/s").chat.completions.create(model="smol", messages=too_long)


def test_a_caller_that_leaves_stops_the_server(llm, serve):
    gateway = serve(plan_for(llm, 600_000))
    with pytest.raises(openai.APITimeoutError):
        sdk(f"{gateway.url}/p/s").with_options(max_retries=0, timeout=1.5).chat.completions.create(**ENDLESS)
    seconds_until_idle(llm)
    assert gateway.logged("call", 1)[0]["outcome"] == "cancelled"
