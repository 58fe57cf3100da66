"""Lets identical calls that overlap share one upstream call. No single caller owns it, so none can cancel it."""

import asyncio

from gateway.core.call import LEAST_USEFUL_S, Branch, Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, TimedOut
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.timers import wait_until
from gateway.core.trace import nothing
from gateway.layers.caching.cache import is_shareable
from gateway.layers.resilience.race import close_unread
from gateway.protocols.http.protocol import HttpProtocol


class _Flight:
    def __init__(self, inner: Service, call: Call) -> None:
        self.leader, self.started_at = call, now()
        self._waiters: list[Branch] = []
        self._is_answering: bool | None = None  # None until it has begun, and False while it only thinks
        self._branch = Branch(call.branch.role, self._began, self._relapsed)
        self.is_stream = False
        self.task = asyncio.create_task(self._fetch(inner, call._replace(branch=self._branch)))

    async def _fetch(self, inner: Service, call: Call) -> Reply:
        reply = await inner(call)
        self.is_stream = reply.stream is not None  # noted now, since the leader may use it up before the others wake
        return reply

    @property
    def is_open(self) -> bool:
        return bool(self._waiters) and not self.task.done()

    def has_time_for(self, call: Call) -> bool:
        """A call that follows a more hurried or a queued lesser one would share a fate that it need not have had."""
        is_outranked = self.leader.trace.priority > call.trace.priority and not self.leader.trace.attempts
        return not is_outranked and self.leader.deadline_at - self.started_at >= 0.9 * (call.deadline_at - now())

    def _began(self, is_answer: bool) -> None:
        self._is_answering = is_answer
        for branch in list(self._waiters):
            branch.on_begin(is_answer)

    def _relapsed(self) -> None:
        self._is_answering = None
        for branch in list(self._waiters):
            branch.on_relapse()

    async def wait(self, call: Call) -> Reply:
        self._waiters.append(call.branch)
        if self._is_answering is not None:
            call.branch.on_begin(self._is_answering)
        try:
            # At its own deadline the shared call ends by itself, and may still have a cut answer to give.
            leaves_first = call.deadline_at < self.leader.deadline_at
            await (wait_until(call.deadline_at, self.task) if leaves_first else asyncio.wait([self.task]))
        except BaseException:
            if call is self.leader:
                self.task.add_done_callback(close_unread)
            raise
        finally:
            self._waiters.remove(call.branch)
            if not self._waiters:
                self._branch.was_overtaken = call.branch.was_overtaken
                self._branch.on_begin = self._branch.on_relapse = nothing  # they point back here
                self.task.cancel()
        if not self.task.done():
            raise TimedOut("deadline_exceeded", "The upstream did not finish in time.", Fault.CALLER)
        return self.task.result()


def coalesce(inner: Service, protocol: HttpProtocol, *, reuses_answers: bool, is_sharded: bool) -> Service:
    flights: dict[bytes, _Flight] = {}

    async def lead(call: Call, key: bytes) -> Reply:
        flight = flights[key] = _Flight(inner, call)
        flight.task.add_done_callback(lambda _: flights.pop(key) if flights.get(key) is flight else None)
        return await flight.wait(call)

    async def follow(call: Call, flight: _Flight) -> Reply | None:
        """None if the shared call gave nothing that this one can use, and it has time to do better."""
        call.trace.decide("coalesce", "an identical call was already under way")
        try:
            reply = await flight.wait(call)
        except Failure as failure:
            # An error that it has no time to outlast says more than the timeout that would follow.
            needed_s = now() - flight.started_at if failure.outcome is Outcome.ERROR else 0
            if call.deadline_at - now() < max(needed_s, LEAST_USEFUL_S):
                raise
            return None
        could_say_more = reply.outcome is Outcome.PARTIAL and call.deadline_at - now() > now() - flight.started_at
        if flight.is_stream or could_say_more or not is_shareable(reply):
            return None
        return Reply(reply.status, list(reply.headers), reply.body, outcome=reply.outcome)

    async def coalesced(call: Call) -> Reply:
        key, request = call.cache_key, protocol.generation(call)
        # Callers who sample expect different texts, unless the plan already serves them stored ones.
        is_alone = request is not None and (request.streamed or not (reuses_answers or request.is_deterministic))
        if key is None or is_alone or call.trace.has_decided("last_call"):
            return await inner(call)
        for _ in range(2):  # after one failure a waiter leads a new call; after two, each goes alone
            flight = flights.get(key)
            if flight is None or not flight.is_open or not flight.has_time_for(call):
                return await lead(call, key)
            # It would lose the part of an answer that its own deadline can give.
            if (request is not None or is_sharded) and call.deadline_at < flight.leader.deadline_at:
                break
            if (reply := await follow(call, flight)) is not None:
                return reply
        return await inner(call)

    return coalesced
