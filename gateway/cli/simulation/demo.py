"""`gateway demo`: the same traffic on two identical sets of simulated servers, one behind the gateway."""

import asyncio
import contextlib
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from random import Random

from rich.console import Console
from rich.progress import Progress

from gateway.cli.common import fail, run_async
from gateway.cli.simulation import demo_report
from gateway.core.bodies.body import Document
from gateway.lab.http_client import JSON, HttpClient
from gateway.lab.llm import MODEL
from gateway.lab.processes import DidNotStart, child
from gateway.lab.servers import PLAN_FILE
from gateway.lab.traffic import Asked, ask, bursty_arrivals, open_loop
from gateway.plan.loading.load import load
from gateway.server.hosting import CannotListen, listen
from gateway.telemetry.waterfall import Line

_RUNS_A_SECOND = 6
_BURSTINESS = 0.3  # chosen: well below Poisson's 1, so that a short demo has bursts
_LOG_WAIT_S = 5  # chosen: several times the second by which a run's line may lag
_LONG_ANSWER = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "min_tokens": 200}
_LEFT_MS = 1200  # chosen: time for a few sentences, but neither model can write all of the long answer


def run(seconds: float, seed: int, *, keep: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the children are stopped too
    console = Console(highlight=False)
    name, pipeline = next(iter(load(PLAN_FILE, {}).plan.pipelines.items()))
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gateway-demo-")))
        log_file = folder / "waterfall.jsonl"
        console.print(f"Sending {seconds:g} s of bursty traffic through [bold]simulated[/] servers.")
        console.print("They have stragglers, and one LLM replica is 3x slower for 10 s of each minute.")
        try:
            direct_urls, gateway_url, admin_url = _start(cleanup, log_file, seed, keep=keep)
        except DidNotStart as error:
            fail(f"A server of the demo did not start: {error}")
        gateway_urls = {stage: f"{gateway_url}/{name}/{stage}" for stage in (each.name for each in pipeline.stages)}
        offsets = bursty_arrivals(_RUNS_A_SECOND, seconds, _BURSTINESS, Random(seed))
        with Progress(console=console) as progress:
            bar = progress.add_task("Runs", total=2 * len(offsets))
            direct, fronted = run_async(_drive([direct_urls, gateway_urls], offsets, lambda: progress.advance(bar)))
        demo_report.show(console, pipeline, direct, fronted, _read_log(log_file, len(offsets)))
        demo_report.show_shortened(console, _LEFT_MS, run_async(_ask_late(gateway_urls["generation"])))
        console.print("The servers are simulated: the figures show how the gateway behaves, not how fast a model is.")
        if keep:
            _stay(gateway_urls["generation"], admin_url, log_file)


def _start(cleanup: contextlib.ExitStack, log_file: Path, seed: int, *, keep: bool) -> tuple[dict[str, str], str, str]:
    direct, fronted = (
        cleanup.enter_context(child(log_file.with_name(f"{arm}.out"), "mock", "--port", 0, "--seed", seed))
        for arm in ("direct", "fronted")
    )
    environment = {f"{stage.upper()}_URL": url for stage, url in fronted.server_urls().items()}
    port, admin_port = (usual if keep and _is_free(usual) else 0 for usual in (8700, 8701))
    arguments = ("serve", PLAN_FILE, "--port", port, "--admin-port", admin_port, "--log-file", log_file)
    gateway = cleanup.enter_context(child(log_file.with_name("gateway.out"), *arguments, environment=environment))
    return direct.server_urls(), *gateway.gateway_urls()


def _is_free(port: int) -> bool:
    try:
        listen("127.0.0.1", port).close()
    except CannotListen:
        return False
    return True


async def _drive(arms: list[dict[str, str]], offsets: list[float], tick: Callable[[], None]) -> list[list[Asked]]:
    with HttpClient() as client:

        async def drive(urls: Mapping[str, str]) -> list[Asked]:
            async def one(number: int, due_at: float) -> Asked:
                # Without the gateway, the replicas take turns.
                turn = {"generation": urls["second_generation"]} if number % 2 and "second_generation" in urls else {}
                asked = await ask(client, {**urls, **turn}, f"run-{number + 1}", due_at)
                tick()
                return asked

            return await open_loop(offsets, one)

        # A server that is still starting would spoil the first runs.
        for urls in arms:
            for stage, path in (("generation", "/health"), ("retrieval", "/"), ("extraction", "/v2/health/ready")):
                await client.fetch(urls[stage] + path)
        return await asyncio.gather(*map(drive, arms))


async def _ask_late(generation_url: str) -> Document:
    url, headers = f"{generation_url}/v1/chat/completions", {**JSON, "X-Remaining-Budget-Ms": str(_LEFT_MS)}
    with HttpClient() as client:
        completion: Document = json.loads((await client.fetch(url, headers, json.dumps(_LONG_ANSWER).encode())).body)
        return completion


def _read_log(log_file: Path, runs: int) -> list[Line]:
    """Read the log, waiting for all run lines: a run is logged up to a second after its last answer."""
    for _ in range(_LOG_WAIT_S * 10):
        lines = [json.loads(line) for line in log_file.read_bytes().split(b"\n")[:-1]]
        if sum(line["event"] == "run" for line in lines) >= runs:
            break
        time.sleep(0.1)
    return lines


def _stay(generation_url: str, admin_url: str, log_file: Path) -> None:
    body = json.dumps(_LONG_ANSWER)
    print("\nThe gateway is still running. Ask for a long answer with only 700 ms left:\n")
    print(f"  curl -i {generation_url}/v1/chat/completions -H 'X-Remaining-Budget-Ms: 700' \\")
    print(f"    -H 'Content-Type: application/json' -d '{body}'\n")
    print(f"Live page: {admin_url}/\nMetrics:   {admin_url}/metrics\nLog:       {log_file}")
    print("Ctrl-C stops it and deletes the log.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
