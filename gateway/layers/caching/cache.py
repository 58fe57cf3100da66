"""Answers a repeated call from memory, and keeps whole answers for the `cache` fallback."""

import hashlib

from gateway.core import Call, Context, Outcome, Output, Reply, Request, Service, WireProtocol, now
from gateway.core.bodies.body import MAX_PARSED_BYTES, dump, dump_request, parse
from gateway.core.bodies.chunks import paced, slices
from gateway.core.http import headers as h
from gateway.layers.generation.events import EventStream
from gateway.layers.site import Site
from gateway.store.cache import Entry
from gateway.store.shared_cache import SharedCache

_NOT_STORED = frozenset({*h.BODY_FINGERPRINTS, b"date", b"age", b"server-timing", b"x-request-id"})
_JSON = [(h.CONTENT_TYPE, b"application/json")]


class StageCache:
    """One stage's part of the cache."""

    def __init__(self, site: Site) -> None:
        stage, shared, caching = site.stage.planned, site.shared, site.stage.planned.caching
        assert caching is not None
        self._store, self._protocol = shared.cache, site.protocol
        self._shared = SharedCache(shared.link, shared.cache) if shared.link else None
        self.ttl_s, self._stale_s = caching.ttl_s, caching.stale_s
        # Who answers is part of each key, so that an edited plan gets none of another model's answers.
        urls = sorted(site.upstream.all_urls) + site.upstream.grpc_urls
        self._stage = repr((site.stage.name, stage.model, urls, site.upstream.headers))
        self._stage += "grpc" * (site.wire is WireProtocol.GRPC)

    async def key_of(self, request: Request) -> bytes | None:
        """The cache key, or None for a request whose answer must not be reused."""
        if request.body is None or not request.repeatable or not self._protocol.is_cacheable(request):
            return None
        if request.method == "HEAD" or b"no-store" in h.cache_directives(request.headers):
            return None
        generation, headers = self._protocol.generation(request), h.identity(request.headers)
        question = generation and generation.without_streaming()
        if generation is not None:
            headers = h.without(headers, (b"accept", b"accept-encoding"))
        head = (self._stage, request.key_digest, request.method, request.path, request.query, headers)
        digest = hashlib.blake2b(repr(head).encode(), digest_size=32)
        async for piece in paced(slices(dump_request(question) if question else request.body.raw)):
            digest.update(piece)
        return digest.digest()

    async def fetch_shared(self, call: Call, *, wants_fresh: bool) -> None:
        """Asks the shared store. Only a fresh answer is awaited: a stale one comes before the upstream fails."""
        if self._shared is None or call.context.cache_key is None:
            return
        known = self._store.get(call.context.cache_key)
        if known is None or (wants_fresh and now() - known.stored_at >= self.ttl_s):
            asked = self._shared.fetch(call.context.cache_key)
            if wants_fresh:
                await self._shared.link.wait_for(asked, call.context.deadline_at - now())

    def answer(self, call: Call, *, fresh: bool) -> Reply | None:
        entry = call.context.cache_key and self._store.get(call.context.cache_key)
        if not entry or now() - entry.stored_at >= self.ttl_s + (0 if fresh else self._stale_s):
            return None
        reply: Reply | None = Reply(entry.status, list(entry.headers), entry.body, trailers=list(entry.trailers))
        generation = self._protocol.generation(call.request)
        if generation is not None and generation.streamed and h.media_type(entry.headers) == b"application/json":
            whole = parse(entry.body) if len(entry.body) <= MAX_PARSED_BYTES else None
            answer = generation.answer_in(whole)
            reply = generation.reply_with(whole) if answer is not None and answer.error is None else None
        if reply is not None:
            reply.headers.append((b"age", b"%d" % (now() - entry.stored_at)))
            reply.outcome = Outcome.CACHED
        return reply

    def keep_when_whole(self, context: Context, reply: Reply) -> None:
        if reply.stream is None:
            self._keep(context, reply)
        elif isinstance(events := reply.stream, EventStream):
            reply.on_close(lambda outcome: self._keep(context, reply, events) if outcome is Outcome.OK else None)

    def _keep(self, context: Context, reply: Reply, events: EventStream | None = None) -> None:
        """Stores the reply if it is the upstream's own, whole answer to the request as the caller made it."""
        is_own = reply.outcome is Outcome.OK and not reply.is_fallback and not context.is_last_call
        output = reply.output or Output()
        is_final = not reply.is_error and reply.status < 300 and output.is_storable and not output.note
        if context.cache_key is None or not (is_own and is_final and is_shareable(reply)):
            return
        if events is None:
            headers, body = h.without(reply.headers, _NOT_STORED), reply.body
        elif events.is_over and events.attempt.generation.can_store_stream and events.answer.is_understood:
            headers, body = _JSON, dump(events.answer.whole())
        else:
            return
        entry = Entry(reply.status, headers, body, now(), now() + self.ttl_s + self._stale_s, tuple(reply.trailers))
        self._store.put(context.cache_key, entry)
        if self._shared is not None:
            self._shared.put(context.cache_key, entry)


def cache(site: Site) -> Service:
    if site.stage.planned.caching is None:
        return site.inner()
    inner, stage_cache = site.inner(), StageCache(site)

    async def cached(call: Call) -> Reply:
        context = call.context
        context.cache_key = await stage_cache.key_of(call.request)
        wants_new = not h.cache_directives(call.request.headers).isdisjoint((b"no-cache", b"max-age=0"))
        wants_fresh = bool(stage_cache.ttl_s) and not wants_new
        await stage_cache.fetch_shared(call, wants_fresh=wants_fresh)
        if wants_fresh and (stored := stage_cache.answer(call, fresh=True)):
            call.trace.decide("cache_hit", "the stored answer is fresh")
            return stored
        reply = await inner(call)
        if not context.is_guarded:  # a guard stores what has passed
            stage_cache.keep_when_whole(context, reply)
        return reply

    return cached


def is_shareable(reply: Reply) -> bool:
    is_for_anyone = h.cache_directives(reply.headers).isdisjoint((b"no-store", b"private"))
    return is_for_anyone and h.first(reply.headers, b"set-cookie") is None
