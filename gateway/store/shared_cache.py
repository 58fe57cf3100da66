"""The second level of the response cache, in the shared store, behind each gateway's own memory."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

import orjson

from gateway.core import now
from gateway.store.cache import Cache, Entry
from gateway.store.connection import Link

MAX_SHARED_BYTES = 1 << 20  # a larger one would hold up the runs that are asked for behind it

_GET = "local entry = redis.call('GET', KEYS[1]) return entry and {entry, redis.call('PTTL', KEYS[1])}"


class SharedCache:
    def __init__(self, link: Link, own: Cache) -> None:
        self.link, self._own = link, own

    def put(self, key: bytes, entry: Entry) -> None:
        life_ms = int((entry.expires_at - entry.stored_at) * 1000)
        if life_ms > 0 and entry.size <= MAX_SHARED_BYTES:
            head = [entry.status, _as_text(entry.headers), life_ms, _as_text(entry.trailers)]
            raw = b"%b\n%b" % (orjson.dumps(head), entry.body)
            self.link.ask("SET", self._key(key), raw, "PX", life_ms)

    def fetch(self, key: bytes) -> asyncio.Future[Any]:
        """Copy an entry from the store into this gateway's own cache, unless that has a newer one by then."""
        answer = self.link.ask("EVAL", _GET, 1, self._key(key))
        answer.add_done_callback(lambda _: self._keep(key, *answer.result()) if answer.result() else None)
        return answer

    def _keep(self, key: bytes, raw: bytes, left_ms: int) -> None:
        head, _, body = raw.partition(b"\n")
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # from another release, perhaps
            status, headers, life_ms, *more = orjson.loads(head)
            trailers = tuple(_as_bytes(more[0] if more else ()))
            expires_at, known = now() + left_ms / 1000, self._own.get(key)
            stored_at = expires_at - life_ms / 1000
            entry = Entry(int(status), _as_bytes(headers), body, stored_at, expires_at, trailers)
            if known is None or known.stored_at < entry.stored_at:
                self._own.put(key, entry)

    def _key(self, key: bytes) -> str:
        return f"{self.link.prefix}:answer:{key.hex()}"


def _as_text(fields: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in fields]


def _as_bytes(fields: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields]
