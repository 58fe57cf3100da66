"""`gateway serve`."""

import gc
import socket
from pathlib import Path

from gateway.cli.common import fail, listen_or_fail, load_or_fail, run_async, say
from gateway.plan.schema import Plan
from gateway.server.hosting import on_stop_signal, url_of
from gateway.server.run import Gateway
from gateway.telemetry.log import LogWriter


def run(plan_file: Path, address: tuple[str, int], admin_address: tuple[str, int], log_file: Path | None) -> None:
    plan, warnings = load_or_fail(plan_file)
    for warning in warnings:
        say(f"Warning: {warning}")
    data = listen_or_fail(*address, "--host or --port")
    admin = listen_or_fail(*admin_address, "--admin-host or --admin-port")
    if log_file is not None and log_file.exists() and log_file.samefile(plan_file):
        fail(f"--log-file names the plan itself, {plan_file}. Choose another file.")
    try:
        log = LogWriter(log_file)
    except OSError as error:
        fail(f"The log file {log_file} cannot be opened: {error.strerror}.")

    say(f"Gateway on {url_of(data)}, admin on {url_of(admin)}")
    for name, pipeline in plan.pipelines.items():
        for stage in pipeline.stages:
            if stage.upstream is not None:
                mode = " (observe)" if pipeline.observes(stage) else ""
                version = "/v1" if plan.upstreams[stage.upstream].kind == "openai" else ""
                say(f"  {url_of(data)}/{name}/{stage.name}{version} -> {stage.upstream}{mode}")
    try:
        run_async(_serve(plan, data, admin, log))
    finally:
        log.close()


async def _serve(plan: Plan, data: socket.socket, admin: socket.socket, log: LogWriter) -> None:
    gateway = Gateway(plan, data, admin, log)
    on_stop_signal(gateway.stop)
    # Otherwise each full collection walks everything loaded so far, and deadlines run late.
    gc.collect()
    gc.freeze()
    await gateway.run()
