"""The `gateway` command. Each subcommand imports what it needs, so that `check` and `--help` start fast."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.measuring.options import PlanFile, commands
from gateway.telemetry.tracing import drop_unknown_propagators
from gateway.version import VERSION

app = typer.Typer(
    help="Make a latency budget hold across the model servers of an AI pipeline. Start with `gateway demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, credentials among them
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(commands)


def _port(about: str, highest: int = 65535) -> object:
    return typer.Option(min=0, max=highest, help=about)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(epilog="Example: gateway serve config/agent-chat.yaml --log-file waterfall.jsonl")
def serve(
    plan: PlanFile,
    host: Annotated[str, typer.Option(help="The address that applications call.")] = "127.0.0.1",
    port: Annotated[int, _port("Its port.")] = 8700,
    admin_host: Annotated[str, typer.Option(help="The address for the live page, health and metrics.")] = "127.0.0.1",
    admin_port: Annotated[int, _port("Its port.")] = 8701,
    log_file: Annotated[
        Path | None, typer.Option(help="Append the waterfall log here, not to standard output.")
    ] = None,
    stop_delay_s: Annotated[
        float, typer.Option(min=0, max=600, help="After SIGTERM, take calls for this long while load balancers notice.")
    ] = 5,
) -> None:
    """Run the proxy. An edited plan applies by itself, or on SIGHUP."""
    from gateway.cli.serve import run

    run(plan, (host, port), (admin_host, admin_port), log_file, stop_delay_s)


@app.command(epilog="Example: gateway check config/agent-chat.yaml --live")
def check(
    plan: PlanFile,
    live: Annotated[bool, typer.Option("--live", help="Also try each upstream.")] = False,
) -> None:
    """Validate a plan and print its budget table. Exits with 2 if something is wrong."""
    from gateway.cli.plans.check import run

    run(plan, live=live)


@app.command(epilog="Example: gateway mock, then gateway serve config/agent-chat.yaml")
def mock(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _port("The first of seven ports in a row; 0 takes any free ones.", 65529)] = 8711,
    seed: Annotated[int, typer.Option(help="Seeds the stragglers and answer lengths.")] = 1,
) -> None:
    """Serve simulated intent, retrieval, generation, safety and extraction servers, and two more for generation."""
    from gateway.cli.simulation.mock import run

    run(host, port, seed)


@app.command(epilog="Example: gateway traffic --rate 10")
def traffic(
    url: Annotated[str, typer.Argument(help="A gateway that serves config/agent-chat.yaml.")] = "http://127.0.0.1:8700",
    rate: Annotated[float, typer.Option(min=0.01, max=200, help="Runs a second, on average.")] = 4,
    seconds: Annotated[float | None, typer.Option(min=1, help="Stop after this long.", show_default="never")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the arrivals.")] = 1,
) -> None:
    """Send the demo's five-stage runs to a running gateway, to fill the live page and the dashboards."""
    from gateway.cli.simulation.traffic import run

    run(url, rate, seconds, seed)


@app.command(epilog="Example: gateway demo --keep")
def demo(
    seconds: Annotated[float, typer.Option(min=1, max=600, help="How long traffic arrives.")] = 25,
    keep: Annotated[bool, typer.Option("--keep", help="Leave it running afterwards, to try by hand.")] = False,
    seed: Annotated[int, typer.Option(help="Seeds the traffic and the servers.")] = 1,
) -> None:
    """Run a five-stage pipeline on simulated servers, with and without the gateway."""
    from gateway.cli.simulation.demo import run

    run(seconds, seed, keep=keep)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name in the plan may not fit the terminal's encoding
    for name in drop_unknown_propagators(os.environ):
        print(f"Warning: OTEL_PROPAGATORS names {name!r}, which is not installed; it is left out.", file=sys.stderr)
    app(prog_name="gateway")
