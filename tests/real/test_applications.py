"""Budgets through real applications: with stock OpenTelemetry and no code, and with each client's hook."""

import asyncio
import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anthropic
import httpx
import httpx2
import openai
import pytest
import qdrant_client
import tritonclient.http
import tritonclient.http.aio
import tritonclient.http.auth

from gateway.client import attach, budget
from gateway.lab.processes import child
from tests.real.programs import ROOT, server
from tests.support.ports import free_port

EXAMPLE = ROOT / "examples/entry"


def test_an_unchanged_applications_later_stages_get_less_time_when_it_dawdles(serve, tmp_path):
    assert "import gateway" not in (source := (EXAMPLE / "app.py").read_text()) and "from gateway" not in source
    programs, port = Path(sys.executable).parent, free_port()
    command = [
        programs / "opentelemetry-instrument",
        programs / "uvicorn",
        "--app-dir",
        EXAMPLE,
        "--port",
        port,
        "app:app",
    ]
    quiet = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")} | {"NO_PROXY": "*"}
    plan = tmp_path / "roomy.yaml"  # so that a busy machine has time
    plan.write_text((EXAMPLE / "plan.yaml").read_text().replace("3000", "30000").replace(" 200,", " 5000,"))
    with child(tmp_path / "mock.out", "mock", "--port", 0) as mock:
        urls = {f"{name.upper()}_URL": url for name, url in mock.server_urls().items()}
        gateway = serve(plan, APP_URL=f"127.0.0.1:{port}", **urls)
        stages = {"SEARCH_URL": f"{gateway.url}/chat/retrieval", "LLM_URL": f"{gateway.url}/chat/generation/v1"}
        with server(tmp_path, "/docs", command, port=port, **quiet, **stages):
            for dawdle_ms in (0, 0, 6000):
                url = f"{gateway.url}/chat/entry/ask?question=why&dawdle_ms={dawdle_ms}"
                assert httpx.get(url, headers={"baggage": "user=7"}, trust_env=False, timeout=60).json()["answer"]
    runs = gateway.logged("run", 3)
    _, prompt, late = (line for line in gateway.logged("call", 9) if line["stage"] == "generation")
    assert late["allowance_ms"] < 24_000 < prompt["allowance_ms"] and late["budget_id"] == runs[2]["budget_id"]
    assert [[call["stage"] for call in run["stages"]] for run in runs] == [["retrieval", "generation"]] * 3
    assert runs[2]["application_ms"] >= 6000


@pytest.fixture
def recorder():
    """Refuses the first request of an SDK that retries, and notes each one's headers."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            body = json.dumps({"data": [], "result": {"collections": []}}).encode()
            self.send_response(503 if self.headers["x-stainless-retry-count"] == "0" else 200)
            for name, value in (("content-type", "application/json"), ("content-length", len(body))):
                self.send_header(name, value)
            self.send_header("retry-after-ms", 50)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", seen
        listening.shutdown()


def of_sdk(kind):
    return lambda url: kind(base_url=url, api_key="none"), lambda client: client.models.list(), 2


def of_httpx(kind):
    return lambda url: kind(base_url=url, trust_env=False), lambda client: client.get("/"), 1


def of_qdrant(kind):
    return lambda url: kind(url=url, check_compatibility=False), lambda client: client.get_collections(), 1


def of_triton(kind):
    return lambda url: kind(url.removeprefix("http://")), lambda client: client.is_server_live(), 1


CLIENTS = {
    f"{kind.__module__}.{kind.__name__}": way(kind)
    for way, kinds in {
        of_httpx: (httpx.Client, httpx.AsyncClient, httpx2.Client, httpx2.AsyncClient),
        of_sdk: (openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic),
        of_qdrant: (qdrant_client.QdrantClient, qdrant_client.AsyncQdrantClient),
        of_triton: (tritonclient.http.InferenceServerClient, tritonclient.http.aio.InferenceServerClient),
    }.items()
    for kind in kinds
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_hook_stamps_each_request_and_each_retry_afresh(recorder, name):
    (make, ask, tries), (url, seen) = CLIENTS[name], recorder

    async def done(result):
        return await result if hasattr(result, "__await__") else result

    async def use():
        client = attach(make(url))
        with budget(60_000, priority="low") as run:
            await done(ask(client))
        await done(ask(client))
        await done(client.aclose() if hasattr(client, "aclose") else client.close())
        return run.id

    run_id = asyncio.run(use())
    stamps = [(each.get_all("x-budget-id"), each["x-budget-priority"]) for each in seen]
    assert stamps == [([run_id], "low")] * tries + [(None, None)] * tries
    left_ms = [float(each["x-remaining-budget-ms"]) for each in seen[:tries]]
    assert 0 < left_ms[-1] <= left_ms[0] - 45 * (tries - 1) and left_ms[0] <= 60_000


def test_tritons_own_plugin_stays_and_the_callers_headers_are_not_changed(recorder):
    (url, seen), own = recorder, {"x-tenant": "a"}
    with contextlib.closing(tritonclient.http.InferenceServerClient(url.removeprefix("http://"))) as client:
        client.register_plugin(tritonclient.http.auth.BasicAuth("user", "password"))
        with budget(1000):
            attach(client).is_server_live(headers=own)
    assert all(seen[0][name] for name in ("authorization", "x-tenant", "x-budget-id")) and "X-Budget-Id" not in own
