"""Accepts connections on one port, and stops without resetting any caller."""

import asyncio
import contextlib
import socket
from ssl import SSLContext

from gateway.server.hosting import BACKLOG
from gateway.server.http1.connection import Connection, Port

_HANDSHAKE_S = 1.0  # chosen: for the last callers' TLS
_FIRST_BYTES_S = 0.1  # chosen: a connection with no request by then is idle, and is closed
_POLL_S = 0.02  # chosen: a delay that nobody notices


class Listener:
    def __init__(self, listening: socket.socket, port: Port, tls: SSLContext | None) -> None:
        self._socket, self._port, self._tls = listening, port, tls
        self._is_stopping, self._is_forced = asyncio.Event(), False
        self.has_started = False

    def retire_connections(self) -> None:
        """Each closes after its next answer, so that callers move to other gateways without an error."""
        self._port.is_retiring = True

    def stop(self, *, at_once: bool = False) -> None:
        self._is_forced = at_once
        self._is_stopping.set()

    async def run(self) -> None:
        """Accepts until `stop`, and returns when its connections have closed."""
        loop, connections = asyncio.get_running_loop(), self._port.connections
        with self._socket:
            server = await loop.create_server(self._connect, sock=self._socket.dup(), ssl=self._tls, backlog=BACKLOG)
            with contextlib.closing(server):
                self.has_started = True
                await self._is_stopping.wait()
                self.retire_connections()
            last_callers = self._accept_waiting()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HANDSHAKE_S):
                greetings = (loop.connect_accepted_socket(self._connect, each, ssl=self._tls) for each in last_callers)
                await asyncio.gather(*greetings, return_exceptions=True)
        if connections and not self._is_forced:
            await asyncio.sleep(_FIRST_BYTES_S)
        for connection in list(connections):
            connection.close_when_idle()
        while connections and not self._is_forced:  # noqa: ASYNC110 (several things may end it)
            await asyncio.sleep(_POLL_S)

    def _connect(self) -> Connection:
        return Connection(self._port)

    def _accept_waiting(self) -> list[socket.socket]:
        """Closing would reset those that the system has accepted, and they cannot know that nothing was read."""
        accepted: list[socket.socket] = []
        with contextlib.suppress(OSError):
            self._socket.setblocking(False)
            while len(accepted) < BACKLOG:
                accepted.append(self._socket.accept()[0])
        return accepted
