"""Keeps idle connections for reuse. Taking or keeping one costs the same however many there are."""

import asyncio
from collections import defaultdict, deque

from gateway.core import now
from gateway.transport.connector import Origin
from gateway.transport.http1.connection import Connection

KEEP_ALIVE_S = 4.0  # vLLM, SGLang and Qdrant close idle connections after 5 s


class Pool:
    def __init__(self, keep_s: float = KEEP_ALIVE_S) -> None:
        self._keep_s = keep_s
        self._idle: defaultdict[Origin, deque[Connection]] = defaultdict(deque)  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

    def take(self, origin: Origin) -> Connection | None:
        """The connection that was used last, since its server is the least likely to be closing it."""
        idle = self._idle.get(origin)
        while idle:
            if self._is_fit(connection := idle.pop()):
                return connection
            connection.transport.close()
        return None

    def keep(self, origin: Origin, connection: Connection) -> None:
        connection.idle_since = now()
        self._idle[origin].append(connection)
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._keep_s, self._close_old)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.transport.abort()

    def _is_fit(self, connection: Connection) -> bool:
        return connection.is_open and now() - connection.idle_since < self._keep_s

    def _close_old(self) -> None:
        for origin, idle in list(self._idle.items()):
            while idle and not self._is_fit(idle[0]):
                idle.popleft().transport.close()
            if not idle:
                del self._idle[origin]
        self._timer = asyncio.get_running_loop().call_later(self._keep_s / 4, self._close_old) if self._idle else None
