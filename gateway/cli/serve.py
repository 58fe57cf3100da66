"""`gateway serve`."""

import contextlib
import gc
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.cli.common import fail, listen_or_fail, load_or_fail, run_async, say
from gateway.plan.schema import Plan
from gateway.server.hosting import on_stop_signal, url_of
from gateway.server.run import Gateway
from gateway.telemetry.log import LogWriter
from gateway.telemetry.tracing import CannotTrace, destination

if TYPE_CHECKING:  # OpenTelemetry is an extra
    from gateway.telemetry.tracing.spans import Spans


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
    with contextlib.closing(log), contextlib.ExitStack() as cleanup:
        run_async(_serve(plan, data, admin, log, _start_tracing(plan, cleanup)))


def _start_tracing(plan: Plan, cleanup: contextlib.ExitStack) -> "Spans | None":
    """Only ever warns: a platform may set these variables for every program, and calls matter more than spans."""
    try:
        if (collector := destination(os.environ)) is None:
            return None
        from gateway.telemetry.tracing.export import exporting

        spans = cleanup.enter_context(exporting(plan, collector))
    except ImportError:
        say("Warning: no traces. They need the extra `otel`: pip install '.[otel]'.")
    except (CannotTrace, ValueError, OSError) as error:
        say(f"Warning: no traces. {error}")
    else:
        say(f"Traces go to {collector.host} over {collector.protocol}.")
        return spans
    return None


async def _serve(plan: Plan, data: socket.socket, admin: socket.socket, log: LogWriter, spans: "Spans | None") -> None:
    gateway = Gateway(plan, data, admin, log, spans)
    on_stop_signal(gateway.stop)
    # Otherwise each full collection walks everything loaded so far, and deadlines run late.
    gc.collect()
    gc.freeze()
    await gateway.run()
