"""One gateway's session with the shared store: its connection and its heartbeats."""

import asyncio
from importlib.util import find_spec

from gateway.plan.schema.access import Store
from gateway.store.connection import Link
from gateway.store.peers import Peers


class NoStoreClient(Exception):
    pass


def check_client(planned: Store | None) -> None:
    if planned is not None and find_spec("valkey") is None:
        raise NoStoreClient("The plan has a `store`, which needs the extra `store`: pip install '.[store]'.")


class Sharing:
    def __init__(self, planned: Store) -> None:
        from gateway.store.valkey import Valkey

        self._client = Valkey(planned)
        self.link = Link(self._client, planned.address, planned.prefix, planned.timeout_ms / 1000)
        self.peers = Peers(self.link, planned.gateways)
        self._is_leaving = asyncio.Event()

    def follow(self, planned: Store) -> None:
        """Apply an edited plan's store settings. The other gateways stay known, so that limits hold across the edit."""
        self._client.follow(planned)
        link = self.link
        link.address, link.prefix, link.timeout_s = planned.address, planned.prefix, planned.timeout_ms / 1000

    def leave(self) -> None:
        self._is_leaving.set()

    async def run(self) -> None:
        """Run the connection and the heartbeats until `leave` is called."""
        try:
            async with asyncio.TaskGroup() as tasks:
                sending, beating = tasks.create_task(self.link.run()), tasks.create_task(self.peers.run())
                await self._is_leaving.wait()
                beating.cancel()
                await self.peers.leave()  # behind all else that waits, so that is sent too
                sending.cancel()
        finally:
            await self._client.aclose()
