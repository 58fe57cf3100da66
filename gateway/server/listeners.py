"""The ports that callers use: the main one, and those of single stages, which an edited plan may change."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.plan.schema.plan import Plan
from gateway.server.http1.connection import Connection, Connections
from gateway.server.http1.hosting import CannotListen, Host, listen
from gateway.server.http1.proxy import Proxy


class Listeners:
    def __init__(self, main: socket.socket, plan: Plan, count_refusal: Callable[[str], None]) -> None:
        self._address, self._connections = main.getsockname()[0], Connections(count_refusal)
        self._tls = self._first_tls = None if plan.tls is None else plan.tls.context
        if self._first_tls is not None:
            self._first_tls.sni_callback = self._use_the_latest_certificate
        self._unserved: dict[int | None, socket.socket] = {None: main}
        self._hosts: dict[int | None, Host] = {}
        self._tasks: dict[Host, asyncio.Task[None]] = {}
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
            for port in stages.keys() - self._hosts.keys() - self._unserved.keys():
                try:
                    opened[port] = undo.enter_context(listen(self._address, port))
                except CannotListen as error:
                    raise CannotListen(f"{error} Give stage {stages[port]} another `port`.") from None
            undo.pop_all()
        self._unserved.update(opened)
        self._connections.most = plan.limits.max_connections
        self._tls = plan.tls.context if plan.tls else None
        for gone in [port for port in self._hosts if port is not None and port not in stages]:
            self._hosts.pop(gone).stop(patience_s=None)

    def serve(self, proxy: Proxy, tasks: asyncio.TaskGroup) -> None:
        connection = partial(Connection, self._connections)
        # The upstream's own Date passes through.
        options: dict[str, Any] = {"http": connection, "date_header": False}
        if self._first_tls is not None:
            options["ssl_context_factory"] = lambda *_: self._first_tls
        while self._unserved:
            port, listener = self._unserved.popitem()
            host = self._hosts[port] = Host(partial(proxy, port=port), listener, **options)
            self._tasks[host] = tasks.create_task(host.run_until_stopped())
        self._tasks = {host: task for host, task in self._tasks.items() if not task.done()}

    @property
    def open_connections(self) -> int:
        return self._connections.open

    @property
    def have_started(self) -> bool:
        return None in self._hosts and self._hosts[None].started

    def retire_connections(self) -> None:
        for host in self._hosts.values():
            host.retire_connections()

    def stop(self, *, at_once: bool = False) -> None:
        for host in self._tasks:
            host.stop(patience_s=None)
            host.force_exit = at_once

    async def closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())
