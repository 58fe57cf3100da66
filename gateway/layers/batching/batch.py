"""Joins calls that differ only in their inputs. No caller owns a batch, so none can cancel or spoil it."""

import asyncio
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from gateway.core.bodies.body import MAX_PARSED_BYTES, dump, has_unparsed
from gateway.core.call import Branch, Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, InternalError, Shed, TimedOut
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.timers import wait_until
from gateway.core.trace import Attempt
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.batching.batch_concurrency import BatchConcurrency, Sent
from gateway.layers.batching.batch_policy import BatchPolicy
from gateway.layers.resilience.race import close_unread
from gateway.protocols.batchable import Batchable
from gateway.protocols.generation.answer import MALFORMED
from gateway.protocols.http.protocol import HttpProtocol

_MOST_KINDS = 1024
# These are about the credentials, the route or the server, which the members share. Any other may be one input's fault.
_SHARED_STATUSES = (401, 403, 404, 429, 502, 503, 504)
_ECHOED_IDS = (b"x-request-id", b"x-correlation-id")  # every member would be shown the first one's
_HEADROOM, _HEADROOM_S = 1.25, 0.003


@dataclass(slots=True, eq=False)
class _Member:
    request: Batchable
    answer: asyncio.Future[Reply] = field(default_factory=asyncio.Future)
    attempts: Callable[[], list[Attempt]] = list  # those of the batch that it is in
    request_ends_at: float = math.inf  # the deadline of that batch
    sending: "tuple[asyncio.Task[bool], list[_Member]] | None" = None


class Server(NamedTuple):
    """What batches are sent to."""

    service: Service
    concurrency: BatchConcurrency
    has_room: Callable[[Call], bool]
    forecast: Forecast


def batch(server: Server, alone: Service, protocol: HttpProtocol, window_s: float, max_size: int) -> Service:
    """`alone` takes the calls that cannot be part of a batch."""
    queues: LRUCache[bytes, _BatchQueue] = LRUCache(_MOST_KINDS)

    async def batched(call: Call) -> Reply:
        is_parsed = (
            call.body is not None and isinstance(call.body.content, bytes) and not has_unparsed(call.document or {})
        )
        request = protocol.batchable(call) if is_parsed and call.repeatable and call.has_time(now()) else None
        if request is None:
            return await alone(call)
        head = call.path, call.query, call.trace.priority, repr((call.key_digest, h.identity(call.headers)))
        key = hashlib.blake2b(dump([*head, request.options])).digest()
        if (queue := queues.get(key)) is None:
            queue = queues[key] = _BatchQueue(server, BatchPolicy(window_s, max_size))
        return await queue.serve(_Member(request))

    return batched


class _BatchQueue:
    """Calls of one kind: those that are filling the next batch, and the batches under way."""

    def __init__(self, server: Server, policy: BatchPolicy) -> None:
        self._inner, self._concurrency, self._has_room, self._forecast = server
        self._policy = policy
        self._filling: list[_Member] = []
        self._window_ends_at = self._urgent_at = math.inf
        self._timer: asyncio.Handle | None = None

    async def serve(self, member: _Member) -> Reply:
        call = member.request.call
        self._join(member)
        try:
            await wait_until(call.deadline_at, member.answer)
            # The request is about to end by itself. Cancelled, it would not be held against the upstream.
            if member.request_ends_at <= call.deadline_at:
                await asyncio.wait([member.answer])
        except BaseException:
            member.answer.add_done_callback(close_unread)
            raise
        finally:
            self._leave(member)
        if not member.answer.cancelled():
            return member.answer.result()
        if not member.attempts():
            call.trace.left_queue_at = now()
            call.trace.decide("shed", cause := "Its batch could not be sent in time.")
            raise Shed("queue_timeout", cause, 0)
        raise TimedOut("deadline_exceeded", "The upstream did not finish in time.", Fault.GATEWAY)

    def _join(self, member: _Member) -> None:
        call = member.request.call
        self._policy.saw_arrival(now(), is_filling=bool(self._filling))
        if self._filling and not self._fits([*self._filling, member]):
            self._send_filling()
        if not self._filling:
            self._window_ends_at, self._urgent_at = now() + self._policy.wait_s, math.inf
        self._filling.append(member)
        if (slow_s := self._forecast.of(WaitKind.PLAIN).slow_s()) is None:
            needs_s = (call.deadline_at - now()) / 2
        else:
            needs_s = _HEADROOM * slow_s + _HEADROOM_S
        self._urgent_at = min(self._urgent_at, call.deadline_at - needs_s)
        self._review()

    def _leave(self, member: _Member) -> None:
        member.answer.cancel()
        _note_attempts(member)
        if member in self._filling:
            self._filling.remove(member)
            self._review()
        elif member.sending and member.answer.cancelled() and all(each.answer.done() for each in member.sending[1]):
            member.sending[0].cancel()
        member.sending = None  # it points back

    def _fits(self, members: list[_Member]) -> bool:
        size_bytes = sum(member.request.call.upload.content_size for member in members)
        return _size(members) <= self._policy.most_inputs(now()) and size_bytes <= MAX_PARSED_BYTES

    def _review(self, *, is_due: bool = False) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if not self._filling:
            return
        policy, concurrency, first = self._policy, self._concurrency, self._filling[0].request.call
        # A batch of its own must be under way, whose end brings the next review.
        if policy.in_flight and concurrency.in_flight >= concurrency.value:
            due_at = math.inf  # in a backlog every call is urgent, and if each went alone it would never end
        elif policy.in_flight and (concurrency.is_reached or not self._has_room(first)):
            due_at = self._urgent_at
        else:
            due_at = min(self._window_ends_at, self._urgent_at)
        # A timer may fire a little early.
        if now() + 0.001 * is_due >= due_at or _size(self._filling) >= policy.most_inputs(now()):
            self._send_filling()
        elif due_at < math.inf:
            self._timer = asyncio.get_running_loop().call_at(due_at, lambda: self._review(is_due=True))

    def _send_filling(self) -> None:
        members, self._filling = self._filling, []
        self._policy.in_flight += 1
        self._concurrency.in_flight += 1
        task = asyncio.create_task(self._answer(members))
        task.add_done_callback(lambda _: self._sent(task, members))
        for member in members:
            member.sending = task, members
            member.request.call.trace.batch_size = _size(members)
            if len(members) > 1:
                member.request.call.trace.decide("batch", f"{len(members)} calls, with {_size(members)} inputs")

    def _sent(self, task: asyncio.Task[bool], members: list[_Member]) -> None:
        self._policy.in_flight -= 1
        self._concurrency.in_flight -= 1
        error = None if task.cancelled() else task.exception()
        for member in members:
            if not member.answer.done():
                member.answer.set_exception(error or InternalError())
        self._review()

    async def _answer(self, members: list[_Member]) -> bool:
        """True if the server took them as they were."""
        if not (members := [member for member in members if not member.answer.done()]):
            return False
        try:
            replies = await self._replies(members)
        except Failure as failure:
            self._policy.saw_failure()
            if len(members) == 1 or not (_may_be_one_inputs_fault(failure) and self._policy.is_server_working):
                # One failure must not look like many to the breaker.
                for position, member in enumerate(each for each in members if not each.answer.done()):
                    member.answer.set_exception(failure.secondhand() if position else failure)
                return False
            replies = None
        if replies is None:
            return await self._answer_in_halves(members)
        first = next((member for member in members if not member.answer.done()), None)
        for member, reply in zip(members, replies, strict=True):
            reply.is_secondhand = member is not first
            reply.close(Outcome.CANCELLED) if member.answer.done() else member.answer.set_result(reply)
        return replies[0].status < 400

    async def _answer_in_halves(self, members: list[_Member]) -> bool:
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        for member in (each for each in members if not each.answer.done()):
            _note_attempts(member)
            member.request.call.trace.decide("unbatch", f"the batch of {len(members)} calls failed, and was split")
        if all(await asyncio.gather(*map(self._answer, halves))):
            self._policy.saw_too_large(now(), _size(members), max(map(_size, halves)))
        return False

    async def _replies(self, members: list[_Member]) -> list[Reply] | None:
        """None if they must be asked for in smaller batches."""
        requests = [member.request for member in members]
        call = requests[0].call
        if len(members) > 1:
            call = type(requests[0]).joined(requests)
            headers = h.without(call.headers, _ECHOED_IDS)
            call = call._replace(headers=h.replaced(headers, b"accept-encoding", b"identity"))
        attempts, earlier = call.trace.attempts, len(call.trace.attempts)
        deadlines = [request.call.deadline_at for request in requests]
        for member in members:
            member.attempts, member.request_ends_at = lambda: attempts[earlier:], max(deadlines)
        call = call._replace(deadline_at=max(deadlines), first_due_at=min(deadlines), branch=Branch(call.branch.role))
        ahead = min(self._concurrency.in_flight, self._concurrency.value) - 1  # any others wait for a slot
        sent = Sent(self._policy, _size(members), ahead, now())
        try:
            reply = await self._inner(call)
        except TimedOut:
            self._concurrency.saw_timeout(sent, now() - sent.at)
            raise
        if reply.status == 200 and len(attempts) > earlier:
            self._policy.saw_answer(now(), _size(members), len(reply.body))
            self._concurrency.saw_answer(sent, attempts[-1].duration_s(now()))
        return [reply] if len(members) == 1 else _split(requests, reply)


def _split(requests: list[Batchable], reply: Reply) -> list[Reply] | None:
    reply.close(Outcome.CANCELLED)
    if reply.stream is not None or reply.status not in (200, *_SHARED_STATUSES):
        return None
    try:
        copies = [Reply(reply.status, list(reply.headers), reply.body) for _ in requests]
        replies = type(requests[0]).split(requests, reply) if reply.status == 200 else copies
    except MALFORMED:
        return None
    for each in replies:
        each.output = reply.output
    return replies


def _may_be_one_inputs_fault(failure: Failure) -> bool:
    was_dropped = failure.outcome is Outcome.ERROR and failure.sent and failure.answer is None
    return was_dropped or (failure.answer is not None and failure.status not in _SHARED_STATUSES)


def _size(members: list[_Member]) -> int:
    return sum(member.request.size for member in members)


def _note_attempts(member: _Member) -> None:
    """They were listed for the batch's first call only."""
    listed = member.request.call.trace.attempts
    listed += [attempt for attempt in member.attempts() if not any(attempt is other for other in listed)]
