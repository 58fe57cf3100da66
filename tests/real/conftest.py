"""Starts the servers that servers/install.sh installed, each when a test first needs it."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from gateway.lab.processes import child
from tests.real.programs import INSTALLED, LLAMA, RECIPES, accepts, output_of, server
from tests.support.ports import free_port


@pytest.fixture(scope="session", params=["llama-server", pytest.param("vllm", marks=pytest.mark.vllm)])
def llm(request, tmp_path_factory):
    if request.param == "vllm":
        command = ["sh", RECIPES / "start_vllm.sh", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        running_metric = "vllm:num_requests_running"
    else:
        command = LLAMA
        running_metric = "llamacpp:requests_processing"
    with server(tmp_path_factory.mktemp("llm"), "/health", command) as running:
        url = running.url
        warm_up = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        httpx.post(f"{url}/v1/chat/completions", json=warm_up, trust_env=False, timeout=120).raise_for_status()
        yield SimpleNamespace(name=request.param, url=url, running_metric=running_metric)


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    folder, port, program = tmp_path_factory.mktemp("ollama"), free_port(), INSTALLED / "ollama/bin/ollama"
    settings = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    (folder / "Modelfile").write_text(f"FROM {INSTALLED / 'smol-q8.gguf'}\n{(RECIPES / 'Modelfile').read_text()}")
    with server(folder, "/api/version", [program, "serve"], port=port, **settings) as running:
        output_of(program, "create", "smol", "-f", folder / "Modelfile", env=os.environ | settings)
        load = {"model": "smol", "keep_alive": -1}
        httpx.post(f"{running.url}/api/generate", json=load, trust_env=False, timeout=120).raise_for_status()
        yield running.url


@pytest.fixture
def llama_pair(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield [cleanup.enter_context(server(tmp_path_factory.mktemp("replica"), "/health", LLAMA)) for _ in range(2)]


@pytest.fixture(scope="module", params=["llama-server", pytest.param("vllm", marks=pytest.mark.vllm)])
def embedder_url(request, tmp_path_factory):
    # With mean pooling, llama-server's answers depend on what its prompt cache holds.
    command = [*LLAMA, "--embeddings", "--pooling", "last"]
    if request.param == "vllm":
        command = ["sh", RECIPES / "start_vllm.sh", "--runner", "pooling"]
    model = {"MODEL": str(INSTALLED / "minilm"), "MAX_LEN": "256"}
    with server(tmp_path_factory.mktemp("embedder"), "/health", command, **model) as running:
        yield running.url


@contextlib.contextmanager
def _triton(folder):
    port, command = free_port(), ["sh", RECIPES / "start_triton.sh"]
    with server(folder, "/v2/health/ready", command, GRPC_PORT=str(port)) as running:
        running.grpc_url = f"http://127.0.0.1:{port}"
        yield running


@pytest.fixture(scope="session")
def triton_server(tmp_path_factory):
    with _triton(tmp_path_factory.mktemp("triton")) as running:
        yield running


@pytest.fixture(scope="session")
def triton_url(triton_server):
    return triton_server.url


@pytest.fixture
def triton_pair(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield [cleanup.enter_context(_triton(tmp_path_factory.mktemp("triton"))) for _ in range(2)]


@pytest.fixture
def milvus_url(tmp_path):
    command = [INSTALLED / "milvus/bin/milvus-lite", "server", "--data-dir", tmp_path / "milvus"]
    with server(tmp_path, None, [*command, "--host", "127.0.0.1", "--port", "{port}"], is_ready=accepts) as running:
        yield running.url


@pytest.fixture(scope="session")
def chroma_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chroma")
    command = [INSTALLED / "chroma/bin/chroma", "run", "--host", "127.0.0.1", "--port", "{port}", "--path", folder]
    with server(folder, "/api/v2/heartbeat", command, ANONYMIZED_TELEMETRY="False") as running:
        yield running.url


@pytest.fixture
def qdrant_server(tmp_path):
    with server(tmp_path, "/", [sys.executable, RECIPES / "qdrant_front.py", "{port}", port := free_port()]) as running:
        running.grpc_url = f"http://127.0.0.1:{port}"
        yield running


@pytest.fixture
def qdrant_url(qdrant_server):
    return qdrant_server.url


class Served:
    def __init__(self, process, log_file):
        self.process, self._log_file = process.process, log_file
        self.url, self.admin_url = process.gateway_urls()

    def logged(self, event, count):
        """Waits for at least `count` lines."""
        for _ in range(2400):
            lines = map(json.loads, self._log_file.read_bytes().split(b"\n")[:-1])
            if len(found := [line for line in lines if line["event"] == event]) >= count:
                return found
            time.sleep(0.05)
        raise AssertionError(f"The log has {len(found)} {event} lines, not {count}.")


@pytest.fixture
def serve(tmp_path):
    """Runs `gateway serve` on a plan, given as a path or as a mapping."""
    with contextlib.ExitStack() as cleanup:

        def start(plan, **environment):
            plan_file, log_file = tmp_path / "plan.yaml", tmp_path / "waterfall.jsonl"
            plan_file.write_text(plan.read_text() if isinstance(plan, Path) else json.dumps(plan))
            arguments = ("serve", plan_file, "--port", 0, "--admin-port", 0, "--log-file", log_file)
            gateway = cleanup.enter_context(child(tmp_path / "gateway.out", *arguments, environment=environment))
            return Served(gateway, log_file)

        yield start
