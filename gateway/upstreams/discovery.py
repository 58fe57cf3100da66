"""Keeps one set of replicas up to date in the background: who they are, and an Upkeep for each."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from gateway.core.call import Replica, Service, Traits
from gateway.plan.schema.values import DNS
from gateway.upstreams.health import Care, Upkeep
from gateway.upstreams.membership import Pool

Resolve = Callable[[str], Awaitable[list[str]]]

RESOLVE_EVERY_S = 2.0
MAX_ADDRESSES = 256
_RESOLVE_PATIENCE_S = 10.0

_notices = logging.getLogger("gateway")


async def resolve(host: str) -> list[str]:
    """A pod with both kinds of address is one replica."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    older = [str(address[0]) for family, *_, address in found if family == socket.AF_INET]
    return older or [f"[{address[0]}]" for *_, address in found]


class Roster:
    """The replicas that a plan's URLs stand for."""

    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self.traits = Traits()
        self.addresses: dict[str, list[str]] = {}  # by URL, as last resolved

    def replicas(self, urls: list[str]) -> list[Replica]:
        """Until a name has been resolved, it is itself the one replica."""
        by_url: dict[str, str | None] = {}
        for url in urls:
            parts = urlsplit(url.removeprefix(DNS))
            port = "" if parts.port is None else f":{parts.port}"
            found = [parts._replace(netloc=address + port).geturl() for address in self.addresses.get(url, ())]
            by_url |= dict.fromkeys(found or [parts.geturl()], parts.netloc if found else None)
        return [Replica(self._upstream, url, host, self.traits) for url, host in by_url.items()]


class Warden:
    def __init__(self, pool: Pool, roster: Roster, urls: list[str], ramp_s: float, lookup: Resolve) -> None:
        self._pool, self._roster, self._urls, self._ramp_s, self._lookup = pool, roster, urls, ramp_s, lookup
        self._care: tuple[Service, Care] | None = None
        self._upkeeps: dict[Replica, Upkeep] = {}
        self._unresolved: set[str] = set()
        self._update()

    def take_care(self, send: Service, care: Care) -> None:
        self._care = send, care
        self._update()

    def _update(self) -> None:
        pool = self._pool
        pool.replace(self._roster.replicas(self._urls), self._ramp_s)
        if self._care is None:
            return
        send, care = self._care
        # While others can take the calls, a newcomer is checked first and then eased in.
        can_wait = any(not pool.standings[replica].is_new for replica in pool.ready())
        for standing in (pool.standings[replica] for replica in pool.replicas):
            if standing.is_new:
                standing.is_new, standing.is_cold = False, bool(care.warm_up) or can_wait
        self._upkeeps = {each: self._upkeeps.get(each) or Upkeep(send, pool, each, care) for each in pool.replicas}

    async def run(self) -> None:
        """Until it is cancelled."""
        named, running = [url for url in self._urls if url.startswith(DNS)], dict[Upkeep, asyncio.Task[None]]()
        async with asyncio.TaskGroup() as tasks:
            while True:
                if any(await asyncio.gather(*map(self._has_changed, named))):
                    self._update()
                for upkeep in running.keys() - self._upkeeps.values():
                    running.pop(upkeep).cancel()
                for upkeep in self._upkeeps.values():
                    running[upkeep] = running.get(upkeep) or tasks.create_task(upkeep.run())
                if not named:
                    return
                await asyncio.sleep(RESOLVE_EVERY_S)

    async def _has_changed(self, url: str) -> bool:
        """A name with no address keeps those that it had: the fault may be the resolver's, and checks will tell."""
        host = urlsplit(url.removeprefix(DNS)).hostname or ""
        try:
            async with asyncio.timeout(_RESOLVE_PATIENCE_S):
                addresses = sorted(set(await self._lookup(host)))[:MAX_ADDRESSES]
        except OSError:
            addresses = []
        if not addresses:
            if url not in self._unresolved:
                _notices.warning("The name %s cannot be resolved, so its replicas stay as they were.", host)
            self._unresolved.add(url)
            return False
        self._unresolved.discard(url)
        if addresses == self._roster.addresses.get(url):
            return False
        self._roster.addresses[url] = addresses
        _notices.warning("The name %s now stands for %s.", host, ", ".join(addresses))
        return True
