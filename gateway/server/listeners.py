"""The ports that callers use: the main one, and those of single stages, which an edited plan may change."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gateway.core.attempt import Pems
from gateway.core.grpc import longest_message
from gateway.plan.schema.plan import Plan
from gateway.server.caller import Caller, ConnectionLimit, Serve
from gateway.server.hosting import CannotListen, address_of, listen
from gateway.server.http1.connection import Port
from gateway.server.http1.listener import Listener
from gateway.server.proxy import Proxy

# The gRPC library has its own limits, which are fixed when a port opens. With this much room, the gateway's refusal is
# usually the one seen, and a reload can raise the plan's.
_ROOM, _FIXED_LIMITS = 2, ("max_body_mb", "max_connections")


class _Key(NamedTuple):
    port: int | None
    is_grpc: bool = False


_MAIN = _Key(None)


class _AnyListener(Protocol):
    has_started: bool

    def retire_connections(self) -> None: ...

    def stop(self, *, at_once: bool = False) -> None: ...

    async def run(self) -> None: ...


class Listeners:
    def __init__(self, main: socket.socket, plan: Plan, count_refusal: Callable[[str], None]) -> None:
        self._address, self._limit = main.getsockname()[0], ConnectionLimit(count_refusal)
        self._tls, self._first_tls = plan.tls, None if plan.tls is None else plan.tls.context
        if self._first_tls is not None:
            self._first_tls.sni_callback = self._use_the_latest_certificate
        self._serve: Serve | None = None
        self._by_port = {_MAIN: self._listener(_MAIN, main)}
        self._unserved = list(self._by_port.values())
        self._tasks: dict[_AnyListener, asyncio.Task[None]] = {}
        self._grpc_limits: dict[str, float] = {}
        self.follow(plan)

    def _use_the_latest_certificate(self, connection: Any, _name: str | None, _context: ssl.SSLContext) -> None:
        connection.context = self._tls and self._tls.context

    def _latest_pems(self) -> Pems:
        return self._tls.pems if self._tls else Pems()

    def follow(self, plan: Plan) -> None:
        """Match the open ports to a plan, or raise CannotListen and change nothing. New ports wait for `serve`."""
        if (plan.tls is None) != (self._tls is None):
            raise CannotListen("Turning `tls` on or off takes a restart.")
        stages = {
            key: f"{name}/{stage.name}"
            for name, pipeline in plan.pipelines.items()
            for stage in pipeline.called
            for key in (_Key(stage.port), _Key(stage.grpc_port, is_grpc=True))
            if key.port
        }
        keeps_grpc = any(key.is_grpc and key in stages for key in self._by_port)
        for name, most in self._grpc_limits.items() if keeps_grpc else ():
            if getattr(plan.limits, name) > most:
                raise CannotListen(f"With a gRPC port, a limits.{name} over {most:.10g} takes a restart.")
        with contextlib.ExitStack() as undo:
            opened: dict[_Key, socket.socket] = {}
            for key in stages.keys() - self._by_port.keys():
                try:
                    opened[key] = undo.enter_context(listen(self._address, key.port or 0))
                except CannotListen as error:
                    name = "grpc_port" if key.is_grpc else "port"
                    raise CannotListen(f"{error} Give stage {stages[key]} another `{name}`.") from None
            undo.pop_all()
        self._limit.most, self._tls = plan.limits.max_connections, plan.tls
        if not keeps_grpc:
            self._grpc_limits = {name: _ROOM * getattr(plan.limits, name) for name in _FIXED_LIMITS}
        for key, listening in opened.items():
            self._by_port[key] = self._listener(key, listening)
            self._unserved.append(self._by_port[key])
        for gone in [key for key in self._by_port if key != _MAIN and key not in stages]:
            self._by_port.pop(gone).stop()

    def serve(self, proxy: Proxy, tasks: asyncio.TaskGroup) -> None:
        self._serve = proxy.serve
        while self._unserved:
            listener = self._unserved.pop()
            self._tasks[listener] = tasks.create_task(listener.run())
        self._tasks = {listener: task for listener, task in self._tasks.items() if not task.done()}

    def _take(self, caller: Caller) -> None:
        assert self._serve is not None  # no listener runs before `serve`
        self._serve(caller)

    def _listener(self, key: _Key, listening: socket.socket) -> _AnyListener:
        if not key.is_grpc:
            return Listener(listening, Port(self._take, self._limit, key.port), self._first_tls)
        from gateway.server.grpc.listener import GrpcListener

        message_mb, connections = self._grpc_limits.values()
        most = longest_message(message_mb * (1 << 20)), int(connections)
        with listening:  # it has shown that the port is free, and the library opens its own
            address = address_of(listening)
        return GrpcListener(address, self._take, self._limit, *most, self._latest_pems if self._tls else None)

    @property
    def have_started(self) -> bool:
        return all(listener.has_started for listener in self._by_port.values())

    def retire_connections(self) -> None:
        for listener in self._by_port.values():
            listener.retire_connections()

    def stop(self, *, at_once: bool = False) -> None:
        for listener in self._tasks:
            listener.stop(at_once=at_once)

    async def closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())
