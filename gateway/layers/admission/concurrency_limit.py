"""Holds an upstream to its limit: a call takes a slot, waits for one while it could still finish, or is shed."""

import asyncio
import contextlib
from collections.abc import Callable

from gateway.core.call import LEAST_USEFUL_S, Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Shed
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.trace import Output
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.admission.limiter import Slot
from gateway.layers.admission.queue import Rank, Waiter
from gateway.layers.admission.queue_forecast import QueueForecast
from gateway.layers.health_reporting import clock_start, judged
from gateway.plan.compile import SlowThresholds
from gateway.upstreams.health_signal import TIMEOUTS, HealthSignal

_DOUBT = 1.5  # a forecast of the wait must exceed the call's patience by this much
_HEADROOM, _HEADROOM_S = 1.25, 0.003
_LOOK_AGAIN_S = 0.005  # for a generation that has no text to end with yet


def admit(
    inner: Service, queue_forecast: QueueForecast, forecast: Forecast, thresholds: SlowThresholds, *, has_spare: bool
) -> Service:
    """`has_spare`: another upstream stands ready, which is better than a long wait for this one."""
    limiter = queue_forecast.limiter

    async def admitted(call: Call) -> Reply:
        if not call.has_time(now()):
            return await inner(call)  # which says so, and sends nothing
        give_up_at = call.deadline_at - max(forecast.need_s(call) or 0, LEAST_USEFUL_S)
        queue_forecast.saw_call(now(), give_up_at - now())
        # On an idle server even a poor chance is worth taking. On a busy one it takes a better chance's place.
        if queue_forecast.is_pressed(now()) and not call.may_divert and (shortfall := forecast.shortfall(call)):
            raise _shed(call, "queue_timeout", f"{limiter.name} is overloaded. {shortfall}", 0)
        slot = limiter.take(call.trace.priority, now())
        if slot is None:
            slot = await _QueuedCall(call, queue_forecast, give_up_at).for_slot(diverts=has_spare and call.may_divert)
            call = call._replace(was_queued=True)
        stay = _Stay(call, slot, queue_forecast, forecast.wait_kind(call), thresholds)
        try:
            reply = await judged(inner, call._replace(offer_cut=stay.offer_cut), thresholds, stay.judge)
        except BaseException as error:
            stay.end(Outcome.ERROR, error.output if isinstance(error, Failure) else None)
            raise
        if reply.status < 400:
            stay.answered(reply.output or Output())

        def ended(ending: Outcome) -> None:
            own = reply.outcome if ending is Outcome.FALLBACK else ending  # to this upstream, a call like any other
            stay.end(Outcome.ERROR if reply.status >= 400 else own, reply.output)

        if reply.stream is not None:
            reply.on_close(ended)
            return reply
        had_waiters = bool(limiter.queue)
        ended(reply.outcome)
        if had_waiters:
            await asyncio.sleep(0)  # the server is idle until the next call is sent, so that goes before this answer
        return reply

    return admitted


class _QueuedCall:
    def __init__(self, call: Call, queue_forecast: QueueForecast, give_up_at: float) -> None:
        self._call, self._queue_forecast, self._limiter = call, queue_forecast, queue_forecast.limiter
        self._rank = Rank.of(call.trace.priority, call.trace.progress)
        self._since, self._give_up_at = now(), give_up_at
        self._woken = asyncio.Event()

    async def for_slot(self, *, diverts: bool) -> Slot:
        limiter, queue_forecast, rank, patience_s = (
            self._limiter,
            self._queue_forecast,
            self._rank,
            self._give_up_at - now(),
        )
        wait_s = limiter.wait_s(rank, behind_equals=not limiter.queue.is_standing(rank, now()))
        is_hopeless = wait_s > _DOUBT * patience_s or (diverts and queue_forecast.is_crowded(rank, now()))
        if patience_s <= 0 or (is_hopeless and not limiter.may_preempt(rank.priority)):
            raise self._shed("queue_too_long", "no slot would be free in time")
        burst_s = queue_forecast.burst_s(now(), patience_s)
        short_queue_s = burst_s / 2 * limiter.size_for(rank.priority)
        waiter = Waiter(
            rank, self._give_up_at, now() + burst_s, short_queue_s, queue_forecast.work_s(now()), self._woken.set
        )
        limiter.join(waiter, now())
        try:
            await self._preempt_if_need_be(waiter)
            was_woken = await self._sleep_until(self._give_up_at)
        except BaseException:
            if (unused := limiter.leave(waiter)) is not None:
                limiter.release(unused, now())
            if self._call.branch.was_overtaken:
                queue_forecast.saw_turned_away(rank.priority, now())
            self._call.trace.left_queue_at = now()
            raise
        if (slot := limiter.leave(waiter)) is not None:
            self._call.trace.decide("queued", f"{(now() - self._since) * 1000:.0f} ms for a slot of {limiter.name}")
            return slot
        if was_woken and now() < self._give_up_at:
            raise self._shed("queue_full", "its queue was full")
        raise self._shed("queue_timeout", "no slot was free in time")

    async def _preempt_if_need_be(self, waiter: Waiter) -> None:
        """At the last moment that lets it finish; at once while that is not known."""
        limiter, longest_s = self._limiter, self._queue_forecast.longest_hold_s(now())
        due_at = min(self._call.deadline_at, self._call.first_due_at)
        at = now() if longest_s is None else due_at - _HEADROOM * longest_s - _HEADROOM_S
        at = min(at, self._give_up_at - _HEADROOM_S)
        while at < self._give_up_at and limiter.may_preempt(waiter.rank.priority) and not await self._sleep_until(at):
            if limiter.preempt(waiter, now()):
                self._call.trace.decide("preempt", f"took a slot of {limiter.name} from a generation of lower priority")
            at = now() + _LOOK_AGAIN_S

    async def _sleep_until(self, at: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(at):
                await self._woken.wait()
        return self._woken.is_set()

    def _shed(self, code: str, why: str) -> Shed:
        limiter, trace = self._limiter, self._call.trace
        self._queue_forecast.saw_turned_away(trace.priority, now())
        load = f"{len(limiter.slots)} of {limiter.limit.value} slots in use and {len(limiter.queue)} waiting"
        cause = f"{limiter.name} is overloaded, with {load}: for this call of {trace.priority.word} priority, {why}."
        return _shed(self._call, code, cause, limiter.wait_s(self._rank))


def _shed(call: Call, code: str, cause: str, retry_after_s: float) -> Shed:
    call.trace.decide("shed", cause)
    call.trace.left_queue_at = now()
    return Shed(code, cause, retry_after_s)


class _Stay:
    """One call's time in its slot, and what that teaches."""

    def __init__(
        self, call: Call, slot: Slot, queue_forecast: QueueForecast, wait: WaitKind, thresholds: SlowThresholds
    ) -> None:
        self._call, self._slot, self._queue_forecast, self._wait, self._thresholds = (
            call,
            slot,
            queue_forecast,
            wait,
            thresholds,
        )
        self._limit, self._since = queue_forecast.limiter.limit, now()

    def offer_cut(self, cut: Callable[[], bool]) -> None:
        self._slot.cut = cut

    def judge(self, signal: HealthSignal) -> None:
        if signal is HealthSignal.OVERLOADED or signal in TIMEOUTS:
            self._limit.saw_overload(self._slot.epoch)

    def answered(self, output: Output) -> None:
        waited_s = (output.first_token_at or now()) - clock_start(self._call, self._since)
        epoch, kind = self._slot.epoch, (self._queue_forecast, self._wait)
        if output.has_tokens or self._wait is WaitKind.PLAIN:
            allowed_s = self._thresholds.first_token_s if output.has_tokens else self._thresholds.budget_s
            self._limit.saw_latency(epoch, kind, waited_s, allowed_s)
        elif output.tokens:  # all of a text mostly measures its length
            self._limit.saw_latency(epoch, (kind, "whole"), waited_s / output.tokens)

    def end(self, outcome: Outcome, output: Output | None) -> None:
        if outcome in (Outcome.OK, Outcome.PARTIAL):
            self._queue_forecast.holds.saw(now(), now() - self._since)
        if output is not None and output.s_per_token is not None:
            affordable_s = self._affordable_pace_s(outcome, output)
            self._limit.saw_pace(self._slot.epoch, (self._queue_forecast, "pace"), output.s_per_token, affordable_s)
        self._queue_forecast.limiter.release(self._slot, now())

    def _affordable_pace_s(self, outcome: Outcome, output: Output) -> float:
        """The slowest at which this answer would have come whole; 0 if it did not, or no budget covers it."""
        if outcome is not Outcome.OK or self._call.trace.until_first_token or output.first_token_at is None:
            return 0
        return (self._thresholds.budget_s - (output.first_token_at - self._since)) / (output.tokens or 1)
