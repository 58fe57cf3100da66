"""One gateway: both ports, and everything behind them."""

import asyncio
import socket
from random import Random
from typing import TYPE_CHECKING

from gateway.plan.schema import Plan
from gateway.server.admin import admin_app
from gateway.server.connection import Connection
from gateway.server.hosting import Host
from gateway.server.proxy import Proxy
from gateway.server.state import StateMetrics
from gateway.stack import Stacks
from gateway.telemetry.loop_lag import watch_loop_lag
from gateway.telemetry.recorder import LineSink, Recorder
from gateway.transport import Transport

if TYPE_CHECKING:  # OpenTelemetry is an extra
    from gateway.telemetry.tracing.spans import Spans


class Gateway:
    def __init__(
        self,
        plan: Plan,
        listener: socket.socket,
        admin_listener: socket.socket,
        log: LineSink,
        spans: "Spans | None" = None,
    ) -> None:
        self._transport = Transport()
        self._recorder = recorder = Recorder(plan, log, spans)
        send = self._transport if spans is None else spans.around(self._transport)
        self._stacks = stacks = Stacks(plan, send, recorder, Random())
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
            chores = [
                tasks.create_task(self._stacks.fleet.look_after_replicas()),
                tasks.create_task(watch_loop_lag(self._recorder.metrics.loop_lag)),
            ]
            try:
                await self._data.run_until_stopped()
            finally:
                self._admin.stop()
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)
                for runs in self._stacks.runs.values():
                    runs.close()
                await self._transport.close()
