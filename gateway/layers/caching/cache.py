"""Answers a repeated call from memory, and keeps whole answers for the `cache` fallback."""

import hashlib

from gateway.core.bodies.body import MAX_PARSED_BYTES, dump, dump_request, parse
from gateway.core.bodies.chunks import paced, slices
from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.protocols.http.protocol import HttpProtocol
from gateway.store.cache import Cache, Entry
from gateway.store.shared_cache import SharedCache

_NOT_STORED = frozenset({*h.BODY_FINGERPRINTS, b"date", b"age", b"server-timing", b"x-request-id"})
_JSON = [(h.CONTENT_TYPE, b"application/json")]


class StageCache:
    """One stage's part of the cache."""

    def __init__(
        self, store: Cache, shared: SharedCache | None, protocol: HttpProtocol, stage: str, ttl_s: float, stale_s: float
    ) -> None:
        """`stage` also says who answers it, so that an edited plan gets none of another model's answers."""
        self._store, self._shared, self._protocol, self._stage = store, shared, protocol, stage
        self.ttl_s, self._stale_s = ttl_s, stale_s

    async def key_of(self, call: Call) -> bytes | None:
        """None for a call whose answer must not be reused."""
        if call.body is None or not call.repeatable or not self._protocol.is_cacheable(call):
            return None
        if call.method == "HEAD" or b"no-store" in h.cache_directives(call.headers):
            return None
        request = self._protocol.generation(call)
        question = request and request.without_streaming()
        headers = h.identity(call.headers)
        if request is not None:
            headers = h.without(headers, (b"accept", b"accept-encoding"))
        head = (self._stage, call.key_digest, call.method, call.path, call.query, headers)
        digest = hashlib.blake2b(repr(head).encode(), digest_size=32)
        async for piece in paced(slices(dump_request(question) if question else call.body.raw)):
            digest.update(piece)
        return digest.digest()

    async def ask_others(self, call: Call, *, wants_fresh: bool) -> None:
        """Only a fresh answer is waited for. A stale one will have come by the time that the upstream fails."""
        if self._shared is None or call.cache_key is None:
            return
        known = self._store.get(call.cache_key)
        if known is None or (wants_fresh and now() - known.stored_at >= self.ttl_s):
            asked = self._shared.fetch(call.cache_key)
            if wants_fresh:
                await self._shared.link.wait_for(asked, call.deadline_at - now())

    def answer(self, call: Call, *, fresh: bool) -> Reply | None:
        entry = call.cache_key and self._store.get(call.cache_key)
        if not entry or now() - entry.stored_at >= self.ttl_s + (0 if fresh else self._stale_s):
            return None
        reply: Reply | None = Reply(entry.status, list(entry.headers), entry.body)
        request = self._protocol.generation(call)
        if request is not None and request.streamed and h.media_type(entry.headers) == b"application/json":
            whole = parse(entry.body) if len(entry.body) <= MAX_PARSED_BYTES else None
            answer = request.answer_in(whole)
            reply = request.reply_with(whole) if answer is not None and answer.error is None else None
        if reply is not None:
            reply.headers.append((b"age", b"%d" % (now() - entry.stored_at)))
            reply.outcome = Outcome.CACHED
        return reply

    def keep(self, call: Call, reply: Reply) -> None:
        """If it is the upstream's own, whole answer to the request as the caller made it."""
        is_own = reply.outcome is Outcome.OK and reply.stand_in is None and 200 <= reply.status < 300
        was_hurried = call.trace.has_decided("last_call")
        if call.cache_key is None or not is_own or was_hurried or not is_shareable(reply):
            return
        if reply.output is not None and not reply.output.is_storable:
            return
        if reply.stream is None:
            headers, body = h.without(reply.headers, _NOT_STORED), reply.body
        elif reply.output is not None and reply.output.whole is not None:
            headers, body = _JSON, dump(reply.output.whole)
        else:
            return
        entry = Entry(reply.status, headers, body, now(), now() + self.ttl_s + self._stale_s)
        self._store.put(call.cache_key, entry)
        if self._shared is not None:
            self._shared.put(call.cache_key, entry)


def cache(inner: Service, stage_cache: StageCache) -> Service:
    async def cached(call: Call) -> Reply:
        call = call._replace(cache_key=await stage_cache.key_of(call))
        wants_new = not h.cache_directives(call.headers).isdisjoint((b"no-cache", b"max-age=0"))
        wants_fresh = bool(stage_cache.ttl_s) and not wants_new
        await stage_cache.ask_others(call, wants_fresh=wants_fresh)
        if wants_fresh and (reply := stage_cache.answer(call, fresh=True)):
            call.trace.decide("cache_hit", "the stored answer is fresh")
            return reply
        answer = await inner(call)
        if answer.stream is None:
            stage_cache.keep(call, answer)
        else:
            answer.on_close(lambda outcome: stage_cache.keep(call, answer) if outcome is Outcome.OK else None)
        return answer

    return cached


def is_shareable(reply: Reply) -> bool:
    is_for_anyone = h.cache_directives(reply.headers).isdisjoint((b"no-store", b"private"))
    return is_for_anyone and h.first(reply.headers, b"set-cookie") is None
