"""Real llama-server's text, checked by a real classifier on Triton, and read by the official SDKs."""

import json
import sys

import anthropic
import openai
import pytest

from tests.real.programs import RECIPES, output_of, server
from tests.support.guarded import REFUSAL, recipe
from tests.support.ports import free_port

KIND = "What a wonderful day it is. I love this beautiful garden."
UNKIND = " This is a horrible, disgusting and miserable failure, and I hate every awful part of it. It is the worst."
ASKED = [{"role": "user", "content": "Thank you, friend. Say something lovely."}]
ROUTE = "/v2/models/sentiment/infer"

pytestmark = pytest.mark.parametrize("llm", ["llama-server"], indirect=True)  # whose grammars dictate the answers


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    command = ["sh", RECIPES / "start_triton.sh", "--model-repository", RECIPES / "classifier_models"]
    settings = {"ENVIRONMENT": "classifier", "GRPC_PORT": str(free_port())}
    with server(tmp_path_factory.mktemp("classifier"), "/v2/health/ready", command, **settings) as running:
        yield running


@pytest.fixture
def plan(llm, classifier):
    def made(budget_ms=120_000, safety_ms=20_000, **guard):
        guard = recipe("Triton") | {"path": ROUTE} | guard
        stages = [
            {"name": "s", "upstream": "llm", "budget_ms": budget_ms, "guard": guard},
            {"name": "safety", "upstream": "classifier", "budget_ms": safety_ms, "batch": {}},
        ]
        upstreams = {
            "llm": {"kind": "openai", "urls": llm.url},
            "classifier": {"kind": "triton", "urls": classifier.url},
        }
        return {"upstreams": upstreams, "pipelines": {"p": {"budget_ms": budget_ms + safety_ms, "stages": stages}}}

    return made


def saying(text):
    return {"extra_body": {"grammar": f'root ::= "{text}"'}, "model": "smol"}


def sdk(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/p/s/v1", api_key="none", max_retries=0)


def streamed(gateway, **asked):
    with sdk(gateway) as client:
        choices = [each for chunk in client.chat.completions.create(stream=True, **asked) for each in chunk.choices]
    return "".join(each.delta.content or "" for each in choices), choices[-1].finish_reason


def test_text_that_passes_comes_whole_in_several_checks(plan, serve):
    gateway = serve(plan(input=True))
    assert streamed(gateway, messages=ASKED, **saying(KIND)) == (KIND, "stop")
    (run,) = gateway.logged("run", 1)
    assert run["result"] == "whole" and sum(each["stage"] == "safety" for each in run["stages"]) >= 2


def test_an_objection_ends_each_api_in_a_way_that_its_sdk_reads(plan, serve):
    gateway, asked = serve(plan()), saying(KIND + UNKIND)
    text, reason = streamed(gateway, messages=ASKED, **asked)
    assert reason == "content_filter" and text.endswith(REFUSAL) and "worst" not in text
    with sdk(gateway) as client:
        whole = client.chat.completions.create(messages=ASKED, **asked).choices[0]
        assert (whole.message.content, whole.finish_reason) == (REFUSAL, "content_filter")
        with client.responses.create(input="Go on.", stream=True, **asked) as events:
            last = list(events)[-1].response
        assert last.incomplete_details.reason == "content_filter" and last.output_text.endswith(REFUSAL)


def test_an_objection_to_the_prompt(plan, serve):
    gateway, messages = serve(plan(input=True)), [{"role": "user", "content": UNKIND}]
    with (
        anthropic.Anthropic(base_url=f"{gateway.url}/p/s", api_key="none") as client,
        client.messages.stream(model="smol", messages=messages, max_tokens=200) as events,
    ):
        message = events.get_final_message()
    assert (message.stop_reason, message.content[0].text) == ("refusal", REFUSAL)


def test_a_cut_answer_is_checked_to_its_end(plan, serve):
    gateway = serve(plan(4000, above=1))
    text, reason = streamed(gateway, model="smol", messages=ASKED, extra_body={"ignore_eos": True})
    (run,) = gateway.logged("run", 1)
    assert text and reason == "length" and run["on_time"] and run["stages"][-1]["stage"] == "safety"


def test_the_densest_text_fits_the_classifier(plan, serve):
    prompt = [{"role": "user", "content": "!?" * 600}]
    with sdk(serve(plan(above=1, input=True))) as client:
        assert client.chat.completions.create(model="smol", messages=prompt, max_tokens=1).choices[0].finish_reason


def test_the_live_check_shows_the_verdict_of_tritons_labels(plan, classifier, tmp_path):
    request = recipe("Triton")["request"] | {"outputs": [{"name": "PROBS", "parameters": {"classification": 1}}]}
    (path := tmp_path / "plan.yaml").write_text(json.dumps(plan(request=request, above=None, matches=":negative$")))
    assert ':1:positive" in ' in output_of(sys.executable, "-m", "gateway", "check", path, "--live")
