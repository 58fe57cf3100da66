"""Two real llama-servers with different models' names, behind one base URL, for two teams."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.real.programs import LLAMA, ROOT, eventually, output_of, server

PLAN = ROOT / "config/two-teams.yaml"
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        commands = ([name if each == "smol" else each for each in LLAMA] for name in ("big", "little"))
        running = [cleanup.enter_context(server(tmp_path_factory.mktemp("llm"), "/health", each)) for each in commands]
        yield {"LLM_URL": running[0].url, "SECOND_LLM_URL": running[1].url}


def replicas(gateway):
    return httpx.get(f"{gateway.admin_url}/status", trust_env=False).json()["upstreams"]["llms"]["replicas"]


def test_each_call_is_answered_by_its_own_model_and_each_team_keeps_to_its_pipelines(urls, serve):
    gateway = serve(PLAN, **urls)
    eventually(lambda: [each for each in replicas(gateway) if not each["serves"]])
    with openai.OpenAI(base_url=f"{gateway.url}/drafts/generation/v1", api_key="marketing-example-key") as client:
        assert sorted(model.id for model in client.models.list()) == ["big", "little"]
        names = ["big", "big", "little", "little"] * 2
        assert [client.chat.completions.create(model=name, **ASKED).model for name in names] == names
        with pytest.raises(openai.PermissionDeniedError, match="only these pipelines: chat"):
            client.with_options(api_key="support-example-key").chat.completions.create(model="big", **ASKED)
    assert {line["tenant"] for line in gateway.logged("call", 8)} == {"marketing"}


def test_traffic_that_bypasses_the_gateway_shows_in_the_servers_load(urls, serve):
    gateway, body = serve(PLAN, **urls), {"prompt": "Once", "max_tokens": 150, "ignore_eos": True}
    with ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(httpx.post, f"{urls['LLM_URL']}/v1/completions", json=body, trust_env=False, timeout=240)
        expected = {"waiting": 2, "running": 4, "kv_cache": 0, "others": 6}
        eventually(lambda: (load := replicas(gateway)[0]["server_load"]) != expected and [load])


def test_the_live_check_shows_which_replica_has_which_model(urls, monkeypatch):
    for name, url in urls.items():
        monkeypatch.setenv(name, url)
    output = output_of(sys.executable, "-m", "gateway", "check", PLAN, "--live")
    assert "Models: big." in output and "Models: little." in output and "differ in their models" in output
