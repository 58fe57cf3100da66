"""Ollama's own client and the OpenAI SDK against real Ollama with SmolLM2-135M-Instruct."""

import time

import httpx
import ollama
import openai
import pytest

from gateway.cli.plans.probe import probe_all
from gateway.plan.schema.plan import Plan
from tests.support.equality import differences
from tests.support.rig import one_stage

QUESTION = "What is the capital of France? Answer in one sentence."
MESSAGES = [{"role": "user", "content": QUESTION}]
COUNTING = {"model": "smol", "prompt": ", ".join(map(str, range(1, 30))), "raw": True}
GREEDY = {"temperature": 0, "repeat_penalty": 1}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks a word up.", "parameters": {}}}]
FIVE_TOKENS = {"ms_per_token": 600_000, "min": 5}
SLACK_S = 1.0  # for a busy machine


@pytest.fixture
def front(serve, ollama_url):
    def start(budget_ms, **stage):
        gateway = serve(one_stage("openai", budget_ms, upstream={"urls": ollama_url}, **stage))
        gateway.base = f"{gateway.url}/p/s"
        gateway.client = ollama.Client(host=gateway.base, trust_env=False)
        gateway.sdk = openai.OpenAI(base_url=f"{gateway.base}/v1", api_key="none", max_retries=0)
        gateway.sdk.models.list()  # as the gateway itself does in the background, a moment after it starts
        return gateway

    return start


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("api/chat", {"messages": MESSAGES, "stream": False, "options": GREEDY | {"num_predict": 12}}),
        ("api/generate", {"prompt": QUESTION, "stream": False, "options": GREEDY | {"num_predict": 4}}),
        ("v1/chat/completions", {"messages": MESSAGES, "temperature": 0, "max_tokens": 12}),
        ("v1/completions", {"prompt": QUESTION, "temperature": 0, "max_tokens": 12}),
        ("v1/responses", {"input": QUESTION, "temperature": 0, "max_output_tokens": 12}),
        ("v1/messages", {"messages": MESSAGES, "temperature": 0, "max_tokens": 12}),
    ],
)
def test_an_assembled_answer_equals_the_direct_one(front, ollama_url, route, body):
    gateway = front(60_000)
    direct, fronted = (
        httpx.post(f"{url}/{route}", json=body | {"model": "smol"}, trust_env=False, timeout=90)
        for url in (ollama_url, gateway.base)
    )
    assert (direct.status_code, fronted.headers["x-budget-outcome"]) == (200, "ok")
    assert differences(direct.json(), fronted.json()) == []
    assert "first_token_ms" in gateway.logged("call", 1)[0], "it was not streamed from the server"


@pytest.mark.parametrize("streamed", [False, True])
def test_an_endless_answer_comes_back_at_its_budget(front, streamed):
    gateway, began = front(2500), time.monotonic()
    got = gateway.client.generate(**COUNTING, options=GREEDY, stream=streamed)
    parts = list(got) if streamed else [got]
    assert time.monotonic() - began < 2.5 + SLACK_S and "30" in "".join(part.response for part in parts)
    assert (parts[-1].done, parts[-1].done_reason) == (True, "length")
    assert gateway.logged("call", 1)[0]["outcome"] == "partial"


@pytest.mark.parametrize("streamed", [False, True])
def test_its_own_chat_is_capped(front, streamed):
    gateway = front(60_000, tokens=FIVE_TOKENS)
    got = gateway.client.chat("smol", MESSAGES, options=GREEDY, stream=streamed)
    last = list(got)[-1] if streamed else got
    assert (last.eval_count, last.done_reason, gateway.logged("call", 1)[0]["outcome"]) == (5, "length", "partial")


@pytest.mark.parametrize("streamed", [False, True])
def test_its_client_reads_an_apology_and_an_error(front, streamed):
    def chat(gateway):
        got = gateway.client.chat("smol", MESSAGES, stream=streamed)
        return "".join(part.message.content for part in (got if streamed else [got]))

    assert chat(front(2, fallback=[{"static": {"text": "Sorry."}}])) == "Sorry."
    with pytest.raises(ollama.ResponseError, match=r"^Stage p/s: .*504"):
        chat(front(2))


def test_the_cap_goes_where_its_v1_reads_it(front):
    sdk = front(60_000, tokens=FIVE_TOKENS).sdk
    chat = sdk.chat.completions.create(model="smol", messages=MESSAGES, temperature=0, max_completion_tokens=900)
    assert (chat.usage.completion_tokens, chat.x_budget) == (5, {"cut": "cap"})


def test_its_completions_are_capped_although_other_servers_would_stop_at_16(front):
    sdk = front(60_000, tokens=FIVE_TOKENS | {"min": 20}).sdk
    story = sdk.completions.create(model="smol", prompt="Tell me a very long story about a lighthouse.", temperature=0)
    assert (story.usage.completion_tokens, story.x_budget) == (20, {"cut": "cap"})


def test_on_the_last_call_the_model_is_not_told_of_the_tools(front, ollama_url):
    gateway, asked = front(60_000, last_call_ms=90_000), {"model": "smol", "messages": MESSAGES}
    direct = ollama.Client(host=ollama_url, trust_env=False)
    without, offered = (direct.chat(**asked, tools=each, options={"num_predict": 1}) for each in (None, TOOLS))
    assert without.prompt_eval_count < offered.prompt_eval_count
    own = gateway.client.chat(**asked, tools=TOOLS, options={"num_predict": 1})
    compatible = gateway.sdk.chat.completions.create(**asked, tools=TOOLS, max_tokens=1)
    assert own.prompt_eval_count == compatible.usage.prompt_tokens == without.prompt_eval_count


def test_the_plans_model_side_calls_and_its_refusals_pass(front):
    client = front(60_000, model="smol").client
    assert client.chat("other", MESSAGES, options={"num_predict": 1}).model == "smol"
    assert [each.model for each in client.list().models] == ["smol:latest"] and client.show("other").template
    with pytest.raises(ollama.ResponseError, match="not found") as refusal:
        front(60_000).client.chat("other", MESSAGES)
    assert refusal.value.status_code == 404


def test_check_live_passes_it(ollama_url):
    (probe,) = probe_all(Plan.model_validate(one_stage("openai", 100, upstream={"urls": ollama_url}, model="smol")))
    assert probe.works and "smol:latest" in probe.finding and "not among" not in probe.finding
