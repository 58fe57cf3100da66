"""The in-memory response cache: bounded in bytes, with expiry and LRU eviction."""

from typing import NamedTuple

from cachetools import TLRUCache

from gateway.core import now
from gateway.core.http import headers as h

_OVERHEAD_BYTES = 512  # the key and the objects around an entry
_LARGEST_SHARE = 1 / 8  # one answer must not push out all the others


class Entry(NamedTuple):
    status: int
    headers: h.Headers
    body: bytes
    stored_at: float
    expires_at: float
    trailers: tuple[tuple[bytes, bytes], ...] = ()

    @property
    def size(self) -> int:
        fields = *self.headers, *self.trailers
        return len(self.body) + sum(len(name) + len(value) + 128 for name, value in fields) + _OVERHEAD_BYTES


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self._entries: TLRUCache[bytes, Entry] = TLRUCache(
            max_bytes, ttu=lambda _key, entry, _now: entry.expires_at, timer=now, getsizeof=lambda entry: entry.size
        )

    @property
    def size_bytes(self) -> float:
        return self._entries.currsize

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def put(self, key: bytes, entry: Entry) -> None:
        if entry.size <= _LARGEST_SHARE * self._entries.maxsize:
            self._entries[key] = entry
        else:
            self._entries.pop(key, None)
