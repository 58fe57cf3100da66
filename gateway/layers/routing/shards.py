"""Asks every shard at once, and merges what has come by the deadline."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache

from gateway.core.bodies.body import Body, Document, parse
from gateway.core.call import Branch, Call, Service
from gateway.core.clock import now, unix_time
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply, json_reply
from gateway.core.trace import Trace
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.caching.cache import is_shareable
from gateway.plan.schema.capacity import Merge
from gateway.plan.schema.plan import Stage, Upstream
from gateway.protocols.generation.answer import MALFORMED
from gateway.protocols.http.listed import Fields
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol
from gateway.protocols.notes import NOTE_KEY, with_note
from gateway.protocols.search import Search, cannot_merge

_ABOUT_FRESH_S = 60.0
_SIDE_WAIT_S = 2.0
_MOST_COLLECTIONS = 1024


class CollectionMetadata:
    """What the shards have said of their collections."""

    def __init__(self, sides: Mapping[str, Service]) -> None:
        self._sides = sides
        self._known: LRUCache[str, tuple[float, Document]] = LRUCache(_MOST_COLLECTIONS)
        self._refreshing: set[asyncio.Task[None]] = set()

    def last(self, path: str) -> Document | None:
        return self._known[path][1] if path in self._known else None

    def refresh(self, shard: str, call: Call, path: str) -> None:
        """If that is due. Meanwhile calls go on with what is known."""
        at, about = self._known[path]
        if now() - at > _ABOUT_FRESH_S:
            self._known[path] = now(), about
            task = asyncio.create_task(self.ask(shard, call._replace(deadline_at=now() + _SIDE_WAIT_S), path))
            self._refreshing.add(task)
            task.add_done_callback(self._refreshing.discard)

    async def ask(self, shard: str, call: Call, path: str) -> None:
        """With the caller's credentials, and within its time."""
        headers, trace = h.without(call.headers, (h.CONTENT_TYPE,)), Trace(now(), unix_time(), is_side_call=True)
        asking = Call("GET", path, path, "", headers, call.upload, trace, body=Body(b""), repeatable=True)
        try:
            reply = await self._sides[shard](asking._replace(deadline_at=call.deadline_at))
        except Failure:
            return
        reply.close(Outcome.OK)
        if reply.status == 200 and (about := parse(reply.body)) is not None:
            self._known[path] = now(), about


def fan_out(
    shards: Mapping[str, Service],
    min_shards: int,
    search_of: Callable[[Call], Search],
    metadata: CollectionMetadata,
    forecast: Forecast,
) -> Service:
    async def fanned_out(call: Call) -> Reply:
        began_at, scatter_gather = now(), _ScatterGather(search_of(call), metadata, len(shards) - min_shards)
        await scatter_gather.ask(shards)
        reply = scatter_gather.reply(list(shards))
        if reply.status == 200 and reply.outcome is Outcome.OK:
            forecast.of(WaitKind.PLAIN).saw(now(), now() - began_at)
        return reply

    return fanned_out


def side_of_shards(sides: Mapping[str, Service], protocol: HttpProtocol, min_shards: int) -> Service:
    """Counts are added up, any other read goes to the first shard that answers, and a write is refused."""

    def hurried(call: Call) -> Call:
        return call._replace(deadline_at=min(call.deadline_at, now() + _SIDE_WAIT_S))

    async def asked(call: Call) -> Reply:
        if call.method not in SAFE_METHODS:
            raise cannot_merge("the gateway does not know which of them a write belongs to")
        if (description := protocol.description(hurried(call) if min_shards < len(sides) else call)) is not None:
            scatter_gather = _ScatterGather(description, CollectionMetadata(sides), len(sides) - min_shards)
            await scatter_gather.ask(sides)
            return scatter_gather.reply(list(sides))
        *others, last = sides.items()
        for name, side in others:
            try:
                return await _noted(name, side, hurried(call))
            except Failure:
                continue
        return await _noted(*last, call)

    return asked


async def _noted(name: str, side: Service, call: Call) -> Reply:
    reply = await side(call._replace(headers=h.replaced(call.headers, b"accept-encoding", b"identity")))
    call.trace.decide("one_shard", f"this is the answer of {name} alone")
    if reply.stream is None and reply.body:
        reply.body = with_note(reply.body, {NOTE_KEY: {"shard": name}})
        reply.headers = h.without(reply.headers, h.BODY_FINGERPRINTS)
    return reply


class _ScatterGather:
    def __init__(self, search: Search, metadata: CollectionMetadata, may_miss: int) -> None:
        self._search, self._metadata, self._may_miss = search, metadata, may_miss
        self._parts: dict[str, Any] = {}
        self._missing: dict[str, Failure | Reply] = {}
        self._asking_about = asyncio.Lock()
        self._is_private = False

    async def ask(self, shards: Mapping[str, Service]) -> None:
        """Until all have answered or run out of time, or too many have failed for the rest to matter."""
        call = self._search.call
        branches = {name: Branch(call.branch.role) for name in shards}
        tasks = [asyncio.create_task(self._ask_one(name, shard, branches[name])) for name, shard in shards.items()]
        try:
            for next_to_end in asyncio.as_completed(tasks):
                await next_to_end
                if len(self._missing) > self._may_miss:
                    break
        finally:
            for task, branch in zip(tasks, branches.values(), strict=True):
                branch.was_overtaken = call.branch.was_overtaken
                # At the deadline each ends by itself, and its breaker must hear that it was late.
                if call.has_time(now()) or call.trace.observed:
                    task.cancel()
            await asyncio.wait(tasks)

    async def _ask_one(self, name: str, shard: Service, branch: Branch) -> None:
        call = self._search.call
        headers = h.replaced(call.headers, b"accept-encoding", b"identity")
        # A slow shard's answer is better than none, if the others' would be sent without it.
        call = call._replace(headers=headers, branch=branch, may_divert=call.may_divert and not self._may_miss)
        try:
            reply = await shard(call)
        except Failure as failure:
            self._missing[name] = failure
            return
        is_whole = reply.stream is None
        self._is_private |= not is_shareable(reply)
        reply.close(Outcome.CANCELLED)
        if reply.status >= 400 and is_whole:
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

    def reply(self, names: list[str]) -> Reply:
        search, trace = self._search, self._search.call.trace
        if self._missing:
            trace.decide("shard_missing", "; ".join(f"{name}: {_cause(why)}" for name, why in self._missing.items()))
        if len(self._missing) > self._may_miss:
            # A server's own refusal says more than the gateway's timeout.
            why = min(self._missing.values(), key=lambda each: isinstance(each, Failure))
            if isinstance(why, Reply):
                return why
            why.sent = True
            raise why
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


def fewest_shards(stage: Stage, upstream: Upstream) -> int:
    return upstream.min_shards if upstream.min_shards and stage.partial else len(upstream.shards)


def fields_of(merge: Merge | None) -> Fields:
    merge = merge or Merge(list=None)
    paths = merge.results, merge.score, merge.id, merge.limit, merge.offset
    results, score, name, limit, offset = (tuple(path.split(".")) if path else () for path in paths)
    totals = [tuple(path.split(".")) for path in merge.totals]
    return Fields(results, score, name, limit, offset, totals, merge.not_paging)
