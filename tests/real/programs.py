"""Runs the programs that servers/install.sh installed."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
RECIPES = Path(__file__).parent / "servers"
INSTALLED = Path(os.environ.get("REAL_SERVERS_DIR") or ROOT / ".servers").resolve()
TOOLS = INSTALLED / "operations/bin"
LLAMA = [INSTALLED / "llama/bin/llama-server", "-m", INSTALLED / "smol-q8.gguf", "-a", "smol", "--offline"]
LLAMA += ["--host", "127.0.0.1", "--port", "{port}", "-t", 1, "-tb", 1, "-np", 4, "-c", 8192, "--metrics"]


@contextlib.contextmanager
def server(folder, health_path, command, *, is_ready=None, port=None, **environment):
    """`{port}` in the command is filled in. `is_ready(port)` stands in for a `health_path`."""
    port, output = port or free_port(), folder / "server.out"
    environment = os.environ | environment | {"DIR": str(INSTALLED), "PORT": str(port)}
    arguments = [str(argument).replace("{port}", str(port)) for argument in command]
    with output.open("wb") as file:
        process = subprocess.Popen(arguments, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        url, give_up_at = f"http://127.0.0.1:{port}", time.monotonic() + 240
        while not (is_ready(port) if is_ready else _is_healthy(url + health_path)):
            assert process.poll() is None and time.monotonic() < give_up_at, output.read_text()[-3000:]
            time.sleep(0.2)
        yield SimpleNamespace(url=url, port=port, process=process)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own process group, for the workers that it started
        process.wait()


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def valkey(folder, *flags, port=None):
    command = [INSTALLED / "fleet/bin/valkey-server", "--port", "{port}", "--save", "", "--dir", folder, *flags]
    return server(folder, None, [*command, "--bind", "127.0.0.1"], is_ready=accepts, port=port)


def _is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, cwd=ROOT, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def eventually(problems):
    """Waits until `problems()` finds none."""
    give_up_at = time.monotonic() + 180
    while found := problems():
        assert time.monotonic() < give_up_at, found
        time.sleep(0.5)
