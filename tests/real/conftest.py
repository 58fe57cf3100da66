"""Starts the servers that servers/install.sh installed, each when a test first needs it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from gateway.lab.processes import child
from gateway.server.hosting import listen

RECIPES = Path(__file__).parent / "servers"
INSTALLED = Path(os.environ.get("REAL_SERVERS_DIR") or Path(__file__).parents[2] / ".servers").resolve()
LLAMA = [INSTALLED / "llama/bin/llama-server", "-m", INSTALLED / "smol-q8.gguf", "-a", "smol", "--offline"]
LLAMA += ["--host", "127.0.0.1", "--port", "{port}", "-t", 1, "-tb", 1, "-np", 4, "-c", 8192, "--metrics"]


def free_port():
    with listen("127.0.0.1", 0) as placeholder:
        return placeholder.getsockname()[1]


@contextlib.contextmanager
def server(folder, health_path, command, **environment):
    """`{port}` in the command is filled in."""
    port, output = free_port(), folder / "server.out"
    environment = os.environ | environment | {"DIR": str(INSTALLED), "PORT": str(port)}
    arguments = [str(argument).replace("{port}", str(port)) for argument in command]
    with output.open("wb") as file:
        process = subprocess.Popen(arguments, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        url, give_up_at = f"http://127.0.0.1:{port}", time.monotonic() + 240
        while not _is_healthy(url + health_path):
            assert process.poll() is None and time.monotonic() < give_up_at, output.read_text()[-3000:]
            time.sleep(0.2)
        yield SimpleNamespace(url=url, process=process)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own process group, for the workers that it started
        process.wait()


def _is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False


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


@pytest.fixture
def llama_pair(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield [cleanup.enter_context(server(tmp_path_factory.mktemp("replica"), "/health", LLAMA)) for _ in range(2)]


@pytest.fixture(scope="session")
def triton_url(tmp_path_factory):
    with server(tmp_path_factory.mktemp("triton"), "/v2/health/ready", ["sh", RECIPES / "start_triton.sh"]) as running:
        yield running.url


@pytest.fixture(scope="session")
def chroma_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chroma")
    command = [INSTALLED / "chroma/bin/chroma", "run", "--host", "127.0.0.1", "--port", "{port}", "--path", folder]
    with server(folder, "/api/v2/heartbeat", command, ANONYMIZED_TELEMETRY="False") as running:
        yield running.url


@pytest.fixture
def qdrant_url(tmp_path):
    with server(tmp_path, "/", [sys.executable, RECIPES / "qdrant_front.py", "{port}"]) as running:
        yield running.url


class Served:
    def __init__(self, url, log_file):
        self.url, self._log_file = url, log_file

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
            return Served(gateway.gateway_urls()[0], log_file)

        yield start
