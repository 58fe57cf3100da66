"""One gateway: both ports, and everything behind them."""

import asyncio
import socket
from random import Random

from gateway.plan.schema import Plan
from gateway.server.admin import admin_app
from gateway.server.connection import Connection
from gateway.server.hosting import Host
from gateway.server.proxy import Proxy
from gateway.server.state import StateMetrics
from gateway.stack import Stacks
from gateway.telemetry.recorder import LineSink, Recorder
from gateway.transport import Transport


class Gateway:
    def __init__(self, plan: Plan, listener: socket.socket, admin_listener: socket.socket, log: LineSink) -> None:
        self._transport, recorder = Transport(), Recorder(plan, log)
        self._stacks = stacks = Stacks(plan, self._transport, recorder.run_ended, Random())
        recorder.metrics.registry.register(StateMetrics(stacks))
        # The upstream's own Date passes through.
        self._data = Host(Proxy(stacks, recorder), listener, http=Connection, date_header=False)
        self._admin = Host(admin_app(stacks, recorder, self.is_ready), admin_listener)

    def is_ready(self) -> bool:
        return self._data.started and not self._data.should_exit

    def stop(self) -> None:
        self._data.stop()

    async def run(self) -> None:
        """Until `stop`, and then until the calls under way have ended."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._admin.run_until_stopped())
            upkeep = tasks.create_task(self._stacks.look_after_replicas())
            try:
                await self._data.run_until_stopped()
            finally:
                self._admin.stop()
                upkeep.cancel()
                await asyncio.wait([upkeep])
                for runs in self._stacks.runs.values():
                    runs.close()
                await self._transport.close()
