"""Runs several ASGI apps under uvicorn on one event loop, and stops them together."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import uvicorn

_BACKLOG = 4096  # Linux's default for somaxconn
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
_DRAIN_S = 30  # Kubernetes' default grace period
_FIRST_BYTES_S = 0.1  # a connection with no request by then is idle, and is closed


class CannotListen(Exception):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        reason = "the host is not known"
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
    raise CannotListen(f"Cannot listen on {host}:{port}: {reason}.")


def url_of(listener: socket.socket, scheme: str = "http", port: int | None = None) -> str:
    host, own_port, *_ = listener.getsockname()
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port or own_port}"


class Host(uvicorn.Server):
    def __init__(self, app: Any, listener: socket.socket, **options: Any) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            **options,
        )
        super().__init__(config)
        self._listener = listener

    async def run_until_stopped(self) -> None:
        with self._listener:
            await self.serve([self._listener.dup()])

    def retire_connections(self) -> None:
        """Each closes after its next answer, so that callers move to other gateways without an error."""
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)

    def stop(self, patience_s: int | None = _DRAIN_S) -> None:
        self.config.timeout_graceful_shutdown, self.should_exit = patience_s, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.retire_connections()
        for server in self.servers:
            server.close()
        await self._take_the_last_callers()
        await super().shutdown(sockets)

    async def _take_the_last_callers(self) -> None:
        """Closing resets those that the system has accepted already, and they cannot know that nothing was read."""
        accepted: list[socket.socket] = []
        with self._listener, contextlib.suppress(OSError):
            self._listener.setblocking(False)
            while len(accepted) < _BACKLOG:
                accepted.append(self._listener.accept()[0])
        protocol: Any = self.config.http_protocol_class
        connect = partial(protocol, config=self.config, server_state=self.server_state, app_state={})
        loop, tls = asyncio.get_running_loop(), self.config.ssl
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                greetings = (loop.connect_accepted_socket(connect, each, ssl=tls) for each in accepted)
                await asyncio.gather(*greetings, return_exceptions=True)
        if self.server_state.connections and not self.force_exit:
            await asyncio.sleep(_FIRST_BYTES_S)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # each server would take the signals from the one before it


def on_signal(name: str, callback: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    if sys.platform != "win32":
        loop.add_signal_handler(signal.Signals[name], callback)
    elif hasattr(signal, name):
        signal.signal(signal.Signals[name], lambda *_: loop.call_soon_threadsafe(callback))


def allow_many_sockets() -> None:
    """The usual limit of 1,024 open files would be a hidden limit of about 500 calls."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240) if hard < 0 else hard, hard))
