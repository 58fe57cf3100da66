"""The ports that callers use: the main one, and those of single stages, which an edited plan may change."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any

from gateway.plan.schema.plan import Plan
from gateway.server.hosting import CannotListen, listen
from gateway.server.http1.connection import ConnectionLimit, Port
from gateway.server.http1.listener import Listener
from gateway.server.proxy import Proxy


class Listeners:
    def __init__(self, main: socket.socket, plan: Plan, count_refusal: Callable[[str], None]) -> None:
        self._address, self._limit = main.getsockname()[0], ConnectionLimit(count_refusal)
        self._tls = self._first_tls = None if plan.tls is None else plan.tls.context
        if self._first_tls is not None:
            self._first_tls.sni_callback = self._use_the_latest_certificate
        self._unserved: dict[int | None, socket.socket] = {None: main}
        self._by_port: dict[int | None, Listener] = {}
        self._tasks: dict[Listener, asyncio.Task[None]] = {}
        self.follow(plan)

    def _use_the_latest_certificate(self, connection: Any, _name: str | None, _context: ssl.SSLContext) -> None:
        connection.context = self._tls

    def follow(self, plan: Plan) -> None:
        """Match the open ports to a plan, or raise CannotListen and change nothing. New ports wait for `serve`."""
        if (plan.tls is None) != (self._tls is None):
            raise CannotListen("Turning `tls` on or off takes a restart.")
        stages = {s.port: f"{name}/{s.name}" for name, each in plan.pipelines.items() for s in each.called if s.port}
        with contextlib.ExitStack() as undo:
            opened: dict[int | None, socket.socket] = {}
            for port in stages.keys() - self._by_port.keys() - self._unserved.keys():
                try:
                    opened[port] = undo.enter_context(listen(self._address, port))
                except CannotListen as error:
                    raise CannotListen(f"{error} Give stage {stages[port]} another `port`.") from None
            undo.pop_all()
        self._unserved.update(opened)
        self._limit.most = plan.limits.max_connections
        self._tls = plan.tls.context if plan.tls else None
        for gone in [port for port in self._by_port if port is not None and port not in stages]:
            self._by_port.pop(gone).stop()

    def serve(self, proxy: Proxy, tasks: asyncio.TaskGroup) -> None:
        while self._unserved:
            port, listening = self._unserved.popitem()
            listener = self._by_port[port] = Listener(listening, Port(proxy.serve, self._limit, port), self._first_tls)
            self._tasks[listener] = tasks.create_task(listener.run())
        self._tasks = {listener: task for listener, task in self._tasks.items() if not task.done()}

    @property
    def have_started(self) -> bool:
        return None in self._by_port and self._by_port[None].has_started

    def retire_connections(self) -> None:
        for listener in self._by_port.values():
            listener.retire_connections()

    def stop(self, *, at_once: bool = False) -> None:
        for listener in self._tasks:
            listener.stop(at_once=at_once)

    async def closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())
