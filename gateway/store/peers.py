"""Tracks by heartbeats which other gateways are alive, so that each can take its share of a limit."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gateway.core import now
from gateway.store.connection import Link

_BEAT_S = 0.25  # chosen: shares of a limit follow a new gateway within a second
_LISTED_MS = 2000  # chosen: eight heartbeats, so that a few late ones do not drop a gateway
_REMEMBERED_S = 2.0  # after that. A store that has restarted lists only those that have been back since.

# Each gateway's field is when it expires, by the store's clock, and then the names of its limits.
_BEAT = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f', now + ARGV[3]) .. ' ' .. ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
local fields, alive = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #fields, 2 do
  local expires, limits = string.match(fields[i + 1], '^(%d+) (.*)$')
  if expires and tonumber(expires) > now then
    table.insert(alive, {fields[i], limits})
  else
    redis.call('HDEL', KEYS[1], fields[i])
  end
end
return alive
"""
_HERE = "*"  # listed by every gateway until it leaves


class Peers:
    def __init__(self, link: Link, assumed: int) -> None:
        self.limits: Collection[str] = ()
        self.on_change: Callable[[], None] = lambda: None
        self.has_tried = asyncio.Event()
        self._link, self._assumed, self._id = link, assumed, secrets.token_hex(8)
        self._others: dict[str, frozenset[str]] | None = None  # until the store has answered
        self._seen_at: dict[str, float] = {}

    def __len__(self) -> int:
        return self.place(_HERE)[1]

    def place(self, limit: str) -> tuple[int, int]:
        """Return this gateway's position among those that have the limit, and how many they are."""
        if self._others is None:
            return self._assumed - 1, self._assumed
        sharing = [other for other, limits in self._others.items() if limit in limits]
        return sum(other < self._id for other in sharing), len(sharing) + 1

    async def run(self) -> None:
        """Send heartbeats until cancelled. While the store is down the peers are assumed alive, so limits hold."""
        while True:
            if (alive := await self._beat(_HERE, *self.limits)) is None:
                self._seen_at = dict.fromkeys(self._seen_at, math.inf)
            else:
                self._update(dict(_read(alive)))
            self.has_tried.set()
            await asyncio.sleep(_BEAT_S)

    async def leave(self) -> None:
        """Deregister this gateway, so that the others take its share at once."""
        if not self._link.error:
            await self._beat()

    def _beat(self, *limits: str) -> asyncio.Future[list[Any] | None]:
        key = f"{self._link.prefix}:gateways"
        return self._link.ask("EVAL", _BEAT, 1, key, self._id, " ".join(limits), _LISTED_MS, is_heartbeat=True)

    def _update(self, listed: dict[str, frozenset[str]]) -> None:
        listed.pop(self._id, None)
        seen_at = {other: min(at, now()) for other, at in self._seen_at.items()} | dict.fromkeys(listed, now())
        self._seen_at = {other: at for other, at in seen_at.items() if now() - at < _REMEMBERED_S}
        known = (self._others or {}) | listed
        others = {other: known[other] for other in self._seen_at}
        if others != self._others:
            self._others = others
            self.on_change()


def _read(alive: list[Any]) -> Iterator[tuple[str, frozenset[str]]]:
    for gateway in alive:
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # not written by a gateway
            name, limits = gateway
            yield name.decode(), frozenset(limits.decode().split())
