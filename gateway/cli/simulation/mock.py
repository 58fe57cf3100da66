"""`gateway mock`: serves the simulated model servers."""

import asyncio

from gateway.cli.common import listen_or_fail, run_async, say
from gateway.lab.servers import simulated_servers
from gateway.server.hosting import Host, on_signal, url_of


def run(host: str, first_port: int, seed: int) -> None:
    apps = simulated_servers(seed)
    ports = {name: first_port and first_port + position for position, name in enumerate(apps)}
    listeners = {name: listen_or_fail(host, port, "--host or --port") for name, port in ports.items()}
    say("Simulated servers, under the names that config/agent-chat.yaml reads. Ctrl-C stops them.")
    for name, listener in listeners.items():
        print(f"{name.upper()}_URL={url_of(listener)}", flush=True)
    run_async(_serve([Host(apps[name], listener) for name, listener in listeners.items()]))


async def _serve(hosts: list[Host]) -> None:
    def stop() -> None:
        for host in hosts:
            host.force_exit = host.should_exit  # the second request does not wait for calls under way
            host.stop()

    on_signal("SIGINT", stop)
    on_signal("SIGTERM", stop)
    await asyncio.gather(*(host.run_until_stopped() for host in hosts))
