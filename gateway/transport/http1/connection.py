"""A connection to an upstream. It hands what happens on it to the exchange that is using it."""

import asyncio
from typing import Any, Protocol


class ConnectionEvents(Protocol):
    def received(self, data: bytes) -> None: ...

    def closed(self, *, tidily: bool) -> None: ...


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.user: ConnectionEvents | None = None
        self.idle_since = 0.0  # while it is in a pool
        self.writable = asyncio.Event()
        self.writable.set()

    @property
    def is_open(self) -> bool:
        return not self.transport.is_closing()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        if transport.get_extra_info("sslcontext"):
            # While reading is paused, uvloop's TLS would read ahead, meet the end, and drop what it has not decrypted.
            transport.set_read_buffer_limits(high=1, low=0)

    def data_received(self, data: bytes) -> None:
        if self.user is None:  # such as a 408 for an idle connection, which is no answer to the next request
            self.transport.abort()
        else:
            self.user.received(data)

    def eof_received(self) -> None:
        if self.user is not None:
            self.user.closed(tidily=True)

    def connection_lost(self, error: Exception | None) -> None:
        if self.user is not None:
            self.user.closed(tidily=error is None)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
