"""Asks every shard at once, and merges what has come by the deadline."""

import asyncio
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from gateway.core import Call, Outcome, Reply, Request, Service, json_reply, now
from gateway.core.bodies.body import Body, Document, parse
from gateway.core.call import settled, unwrap
from gateway.core.failures import Failure, Rejected, UpstreamFailed
from gateway.core.http import headers as h
from gateway.forecast.forecast import WaitKind
from gateway.layers.caching.cache import is_shareable
from gateway.layers.site import Site, Traffic
from gateway.plan.schema.capacity import Merge
from gateway.protocols.budget_field import NOTE_KEY, with_note
from gateway.protocols.generation.answer import MALFORMED
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol
from gateway.protocols.http.shard_merge import Fields
from gateway.protocols.shard_search import Search, cannot_merge

_METADATA_FRESH_S = 60.0  # chosen: a collection's scoring hardly ever changes
_SIDE_WAIT_S = 2.0  # chosen: ample for a read of metadata, while another shard could answer it
_MAX_COLLECTIONS = 1024  # a memory bound


class CollectionMetadata:
    """What the shards have said of their collections."""

    def __init__(self, sides: Mapping[str, Service]) -> None:
        self._sides = sides
        self._known: LRUCache[str, tuple[float, Document]] = LRUCache(_MAX_COLLECTIONS)
        self._refreshing: set[asyncio.Task[None]] = set()

    def last(self, path: str) -> Document | None:
        return self._known[path][1] if path in self._known else None

    def refresh(self, shard: str, call: Call, path: str) -> None:
        """Refreshes old metadata in the background. Meanwhile calls go on with what is known."""
        at, about = self._known[path]
        if now() - at > _METADATA_FRESH_S:
            self._known[path] = now(), about
            task = asyncio.create_task(self.ask(shard, call.with_deadline(now() + _SIDE_WAIT_S), path))
            self._refreshing.add(task)
            task.add_done_callback(self._refreshing.discard)

    async def ask(self, shard: str, call: Call, path: str) -> None:
        """Fetches the metadata, with the caller's credentials and within its time."""
        headers = h.without(call.request.headers, (h.CONTENT_TYPE,))
        request = Request("GET", path, path, "", headers, call.request.upload, body=Body(b""), repeatable=True)
        reply = await settled(self._sides[shard], Call.of_gateway(request, call.context.deadline_at))
        if isinstance(reply, Failure):
            return
        reply.close(Outcome.OK)
        if reply.status == 200 and (about := parse(reply.body)) is not None:
            self._known[path] = now(), about


def shards(site: Site) -> Service:
    upstream, protocol, forecasts = site.upstream, site.protocol, site.forecasts
    if not upstream.shards:
        return site.inner()
    services = {shard.name: site.inner(shard=shard) for shard in site.replica_sets}
    may_miss = len(services) - upstream.min_shards if upstream.min_shards and site.stage.planned.partial else 0
    if site.traffic is Traffic.SIDE:
        return _side_of_shards(services, protocol, may_miss)
    metadata = CollectionMetadata({shard.name: site.direct(shard) for shard in site.replica_sets})
    fields, ascending = _fields_of(upstream.merge), None if upstream.order is None else upstream.order == "asc"

    async def fanned_out(call: Call) -> Reply:
        if call.context.is_session:
            raise Rejected(400, "not_mergeable", "A WebSocket cannot go to several shards.")
        began_at, search = now(), protocol.search(call.request, fields, ascending)
        reply = await _ScatterGather(call, search, metadata, may_miss).reply(services)
        if reply.status == 200 and reply.outcome is Outcome.OK:
            forecasts.of(call.request).of(WaitKind.PLAIN).saw(now(), now() - began_at)
        return reply

    return fanned_out


def _side_of_shards(sides: Mapping[str, Service], protocol: HttpProtocol, may_miss: int) -> Service:
    """Counts are added up, any other read goes to the first shard that answers, and a write is refused."""

    def hurried(call: Call) -> Call:
        return call.with_deadline(min(call.context.deadline_at, now() + _SIDE_WAIT_S))

    async def asked(call: Call) -> Reply:
        if call.request.method not in SAFE_METHODS:
            raise cannot_merge("the gateway does not know which of them a write belongs to")
        if (description := protocol.description(call.request)) is not None:
            call = hurried(call) if may_miss else call
            return await _ScatterGather(call, description, CollectionMetadata(sides), may_miss).reply(sides)
        *others, last = sides.items()
        for name, side in others:
            try:
                return await _noted(name, side, hurried(call))
            except Failure:
                continue
        return await _noted(*last, call)

    return asked


async def _noted(name: str, side: Service, call: Call) -> Reply:
    reply = await side(call.with_request(call.request.asking_uncompressed()))
    call.trace.decide("one_shard", f"this is the answer of {name} alone")
    if reply.stream is None and reply.body:
        reply.body = with_note(reply.body, {NOTE_KEY: {"shard": name}})
        reply.headers = h.without(reply.headers, h.BODY_FINGERPRINTS)
    return reply


class _ScatterGather:
    def __init__(self, call: Call, search: Search, metadata: CollectionMetadata, may_miss: int) -> None:
        self._call = call.with_request(search.request.asking_uncompressed())
        self._search, self._metadata, self._may_miss = search, metadata, may_miss
        self._parts: dict[str, Any] = {}
        self._missing: dict[str, Failure | Reply] = {}
        self._asking_about = asyncio.Lock()
        self._is_private = False

    async def reply(self, services: Mapping[str, Service]) -> Reply:
        """Waits until all have answered or run out of time, or too many have failed for the rest to matter."""
        context, branch = self._call.context, self._call.branch.detached()
        # A slow shard's answer is better than none, if the others' would be sent without it.
        branch.may_divert &= not self._may_miss
        tasks = [asyncio.create_task(self._ask_one(*each, self._call.with_branch(branch))) for each in services.items()]
        try:
            for next_to_end in asyncio.as_completed(tasks):
                await next_to_end
                if len(self._missing) > self._may_miss:
                    break
        finally:
            branch.is_overtaken = self._call.branch.was_overtaken
            # At the deadline each ends by itself, and its breaker must hear that it was late.
            for task in tasks if context.has_time(now()) or context.observed else ():
                task.cancel()
            await asyncio.wait(tasks)
        return self._merged(list(services))

    async def _ask_one(self, name: str, shard: Service, call: Call) -> None:
        if isinstance(reply := await settled(shard, call), Failure):
            self._missing[name] = reply
            return
        is_whole = reply.stream is None
        self._is_private |= not is_shareable(reply)
        reply.close(Outcome.CANCELLED)
        if reply.is_error and is_whole:
            self._missing[name] = reply
            return
        try:
            self._parts[name] = self._search.read((parse(b'{"": %b}' % reply.body) or {})[""])
        except MALFORMED:
            why = "is not a list of results with scores" if is_whole else "is over 8 MB, or a stream"
            self._missing[name] = UpstreamFailed("upstream_invalid", f"The answer of {name} {why}.")
            return
        if (path := self._search.about) is not None:
            async with self._asking_about:  # one shard after another, until one has said
                if self._metadata.last(path) is None:
                    await self._metadata.ask(name, call, path)
                else:
                    self._metadata.refresh(name, call, path)

    def _merged(self, names: list[str]) -> Reply:
        search, trace = self._search, self._call.trace
        if self._missing:
            trace.decide("shard_missing", "; ".join(f"{name}: {_cause(why)}" for name, why in self._missing.items()))
        if len(self._missing) > self._may_miss:
            # A server's own refusal says more than the gateway's timeout.
            why = min(self._missing.values(), key=lambda each: isinstance(each, Failure))
            if isinstance(why, Failure):
                why.sent = True
            return unwrap(why)
        about = None if search.about is None else self._metadata.last(search.about)
        answer = search.merged([self._parts[name] for name in names if name in self._parts], about)
        if self._missing and isinstance(answer, dict):
            noted = note if isinstance(note := answer.get(NOTE_KEY), dict) else {}
            answer |= {NOTE_KEY: noted | {"shards": len(names), "missing": list(self._missing)}}
        reply = json_reply(answer)
        if self._is_private:
            reply.headers.append((h.CACHE_CONTROL, b"no-store"))
        reply.outcome = Outcome.PARTIAL if self._missing else Outcome.OK
        return reply


def _cause(why: Failure | Reply) -> str:
    return why.cause if isinstance(why, Failure) else f"It answered {why.status}."


def _fields_of(merge: Merge | None) -> Fields:
    merge = merge or Merge(list=None)
    paths = merge.results, merge.score, merge.id, merge.limit, merge.offset
    results, score, name, limit, offset = (tuple(path.split(".")) if path else () for path in paths)
    totals = [tuple(path.split(".")) for path in merge.totals]
    return Fields(results, score, name, limit, offset, totals, merge.not_paging)
