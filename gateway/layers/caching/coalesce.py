"""Lets identical calls that overlap share one upstream call. No single caller owns it, so none can cancel it."""

import asyncio

from gateway.core import MIN_USEFUL_S, Branch, Call, Context, Outcome, Reply, Service, now
from gateway.core.call import settled, unwrap
from gateway.core.failures import DeadlineExceeded, Failure, Fault
from gateway.core.timers import wait_until
from gateway.layers.caching.cache import is_shareable
from gateway.layers.resilience.race import close_unread
from gateway.layers.site import Site

_SIMILAR_TIME = 0.9  # chosen: a leader that had nearly as long as its follower is as good as a call of its own


class _Flight(Branch):
    """One shared call, and the callers that wait for it."""

    def __init__(self, inner: Service, call: Call) -> None:
        super().__init__(call.branch)
        self.parent, self.leader, self.started_at = None, call.context, now()
        self._waiters: list[Branch] = []
        self._is_answering: bool | None = None  # None until it has begun, and False while it only thinks
        self.task = asyncio.create_task(settled(inner, call.with_branch(self)))

    @property
    def is_open(self) -> bool:
        return bool(self._waiters) and not self.task.done()

    def has_time_for(self, context: Context) -> bool:
        """Whether a call may join: the leader has about as much time, and is not queued at a lower priority."""
        is_outranked = self.leader.priority > context.priority and not self.leader.attempts
        had_s = self.leader.deadline_at - self.started_at
        return not is_outranked and had_s >= _SIMILAR_TIME * (context.deadline_at - now())

    def began(self, is_answer: bool) -> None:
        self._is_answering = is_answer
        for branch in list(self._waiters):
            branch.began(is_answer)

    def restarted(self) -> None:
        self._is_answering = None
        for branch in list(self._waiters):
            branch.restarted()

    async def wait(self, call: Call) -> Reply | Failure:
        self._waiters.append(call.branch)
        if self._is_answering is not None:
            call.branch.began(self._is_answering)
        try:
            # At its own deadline the shared call ends by itself, and may still have a cut answer to give.
            leaves_first = call.context.deadline_at < self.leader.deadline_at
            await (wait_until(call.context.deadline_at, self.task) if leaves_first else asyncio.wait([self.task]))
        except BaseException:
            if call.context is self.leader:
                self.task.add_done_callback(close_unread)
            raise
        finally:
            self._waiters.remove(call.branch)
            if not self._waiters:
                self.is_overtaken = call.branch.was_overtaken
                self.task.cancel()
        return self.task.result() if self.task.done() else DeadlineExceeded(Fault.CALLER)


def coalesce(site: Site) -> Service:
    inner, protocol, caching = site.inner(), site.protocol, site.stage.planned.caching
    if caching is None or site.route is not site.stage.routes[0]:
        return inner
    flights, is_sharded = dict[bytes, _Flight](), bool(site.upstream.shards)

    async def lead(call: Call, key: bytes) -> Reply:
        flight = flights[key] = _Flight(inner, call)
        flight.task.add_done_callback(lambda _: flights.pop(key) if flights.get(key) is flight else None)
        return unwrap(await flight.wait(call))

    async def follow(call: Call, flight: _Flight) -> Reply | None:
        """Waits for the shared reply. Returns None if this call cannot use it, and has time for its own."""
        call.trace.decide("coalesce", "an identical call was already under way")
        shared = await flight.wait(call)
        left_s, took_s = call.context.deadline_at - now(), now() - flight.started_at
        if isinstance(shared, Failure):
            # An error that it has no time to outlast says more than the timeout that would follow.
            needed_s = took_s if shared.outcome is Outcome.ERROR else 0
            return unwrap(shared) if left_s < max(needed_s, MIN_USEFUL_S) else None
        could_say_more = shared.outcome is Outcome.PARTIAL and left_s > took_s
        if shared.stream is not None or could_say_more or not is_shareable(shared):
            return None
        return Reply(shared.status, list(shared.headers), shared.body, outcome=shared.outcome, trailers=shared.trailers)

    async def coalesced(call: Call) -> Reply:
        context, key, generation = call.context, call.context.cache_key, protocol.generation(call.request)
        # Callers who sample expect different texts, unless the plan already serves them stored ones.
        is_alone = generation and (generation.streamed or not (caching.ttl_s or generation.is_deterministic))
        if key is None or is_alone or context.is_last_call:
            return await inner(call)
        for _ in range(2):  # after one failure a waiter leads a new call; after two, each goes alone
            flight = flights.get(key)
            if flight is None or not flight.is_open or not flight.has_time_for(context):
                return await lead(call, key)
            # It would lose the part of an answer that its own deadline can give.
            if (generation or is_sharded) and context.deadline_at < flight.leader.deadline_at:
                break
            if (reply := await follow(call, flight)) is not None:
                return reply
        return await inner(call)

    return coalesced
