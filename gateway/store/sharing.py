"""One gateway's membership of a store, from its first heartbeat to its goodbye."""

import asyncio
import contextlib
from importlib.util import find_spec
from pathlib import Path

from gateway.plan.access import Store
from gateway.store.link import Link
from gateway.store.peers import Peers


class NoStoreClient(Exception):
    pass


def check_client(planned: Store | None) -> None:
    if planned is not None and find_spec("valkey") is None:
        raise NoStoreClient("The plan has a `store`, which needs the extra `store`: pip install '.[store]'.")


class Sharing:
    def __init__(self, planned: Store) -> None:
        from gateway.store.valkey import Valkey

        self.planned, self._client = planned, Valkey(planned)
        self.link = Link(self._client, planned.address, planned.prefix, planned.timeout_ms / 1000)
        self.peers = Peers(self.link, planned.gateways)
        self._certificates, self._is_leaving = _certificates(planned), asyncio.Event()

    def is_for(self, planned: Store | None) -> bool:
        return planned == self.planned and self._certificates == _certificates(planned)

    def leave(self) -> None:
        self._is_leaving.set()

    async def run(self) -> None:
        """Until `leave`."""
        try:
            async with asyncio.TaskGroup() as tasks:
                sending, beating = tasks.create_task(self.link.run()), tasks.create_task(self.peers.run())
                await self._is_leaving.wait()
                beating.cancel()
                await self.peers.leave()  # behind all else that waits, so that is sent too
                sending.cancel()
        finally:
            await self._client.aclose()


def _certificates(planned: Store) -> list[bytes]:
    with contextlib.suppress(OSError):
        return [Path(file).read_bytes() for file in (planned.tls.files if planned.tls else ())]
    return []
