"""Listening sockets, signals, and uvicorn for the ASGI apps: the admin port and the simulated servers."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn

BACKLOG = 4096  # Linux's default for somaxconn
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_S = 75
_DRAIN_S = 30  # Kubernetes' default grace period


class CannotListen(Exception):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (socket.gaierror, UnicodeError):
        reason = "the host is not known"
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
    raise CannotListen(f"Cannot listen on {host}:{port}: {reason}.")


def address_of(listener: socket.socket, port: int | None = None) -> str:
    host, own_port, *_ = listener.getsockname()
    return f"{f'[{host}]' if ':' in host else host}:{port or own_port}"


def url_of(listener: socket.socket, scheme: str = "http", port: int | None = None) -> str:
    return f"{scheme}://{address_of(listener, port)}"


class Host(uvicorn.Server):
    def __init__(self, app: Any, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_S,
        )
        super().__init__(config)
        self._listener = listener

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        self.should_exit = True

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
