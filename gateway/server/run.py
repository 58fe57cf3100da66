"""Starts and stops one gateway."""

import asyncio
import gc
import socket

from gateway.plan.schema import Plan
from gateway.server.admin import admin_app
from gateway.server.connection import Connection
from gateway.server.hosting import Host, on_stop_signal
from gateway.server.proxy import Proxy
from gateway.stack import Stacks
from gateway.telemetry.recorder import LineSink, Recorder
from gateway.transport import Transport


async def serve(plan: Plan, data_listener: socket.socket, admin_listener: socket.socket, log: LineSink) -> None:
    transport, recorder = Transport(), Recorder(plan, log)
    stacks = Stacks(plan, transport, recorder.run_ended)
    recorder.export_count(
        "runs_evicted",
        "Runs forgotten early because the table was full.",
        lambda: sum(runs.evicted for runs in stacks.runs.values()),
    )
    # The upstream's own Date passes through.
    data = Host(Proxy(stacks, recorder), data_listener, http=Connection, date_header=False)
    admin = Host(admin_app(stacks, recorder, lambda: data.started and not data.should_exit), admin_listener)
    on_stop_signal(data.stop)
    # Otherwise each full collection walks everything loaded so far, and deadlines run late.
    gc.collect()
    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(admin.run_until_stopped())
        try:
            await data.run_until_stopped()
        finally:
            admin.stop()
            for runs in stacks.runs.values():
                runs.close()
            await transport.close()
