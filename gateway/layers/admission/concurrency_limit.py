"""Holds an upstream to its limit: a call takes a slot, waits for one while it could still finish, or is shed."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from gateway.core import MIN_USEFUL_S, Call, Outcome, Output, Replica, Reply, Service, WireProtocol, now
from gateway.core.failures import ErrorCode, Failure, Shed
from gateway.core.timers import Timer
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.forecast.latency import with_headroom
from gateway.forecast.loop_lag import LoopLag
from gateway.layers.admission.adaptive_limit import AutoLimit
from gateway.layers.admission.limiter import Slot
from gateway.layers.admission.queue import Waiter
from gateway.layers.admission.queue_forecast import QueueForecast
from gateway.layers.health_reporting import MonitoredCall
from gateway.layers.site import Site
from gateway.plan.compile import StageBudget
from gateway.upstreams.health_signal import TIMEOUTS, HealthSignal

_DOUBT = 1.5  # chosen: forecasts of the wait are rough, so one must exceed the call's patience by this much
_LOOK_AGAIN_S = 0.005  # chosen: less than a token takes, for a generation that has no text to end with yet


def queue_forecast_of(site: Site) -> QueueForecast | None:
    """The stage's queue forecast, or None where there is no limit."""
    if (limiter := site.limiter) is None:
        return None
    return site.state("queue_forecast", partial(QueueForecast, limiter, site.budget), limiter)


def limit_concurrency(site: Site) -> Service:
    inner, forecasts, live, loop_lag = site.inner(), site.forecasts, site.budget, site.shared.dependencies.loop_lag
    if (queue_forecast := queue_forecast_of(site)) is None:
        return inner
    limiter, members = queue_forecast.limiter, site.replica_set.members
    # Another upstream stands ready, which is better than a long wait for this one.
    has_fallback = site.route.upstream != site.stage.routes[-1].upstream and site.shard is None

    async def limited(call: Call) -> Reply:
        context, may_divert, forecast = call.context, call.branch.may_divert, forecasts.of(call.request)
        if not context.has_time(now()):
            return await inner(call)  # which says so, and sends nothing
        give_up_at = context.deadline_at - max(forecast.need_s(call) or 0, MIN_USEFUL_S)
        queue_forecast.saw_call(now(), give_up_at - now())
        # On an idle server even a poor chance is worth taking. On a busy one it takes a better chance's place.
        if (
            queue_forecast.is_pressed(context.tenant, now())
            and not may_divert
            and (shortfall := forecast.shortfall(call))
        ):
            raise shed(call, "queue_timeout", f"{limiter.name} is overloaded. {shortfall}", 0)
        free = limiter.take(context.priority, now(), context.tenant, queue_forecast.work_s(now()))
        slot = free or await _QueuedCall(call, queue_forecast, give_up_at).for_slot(diverts=has_fallback and may_divert)
        holder = _SlotHolder(call, live, loop_lag, slot, queue_forecast, forecast)
        holder.was_queued = free is None
        if isinstance(limiter.limit, AutoLimit):
            limiter.limit.saw_servers(slot.epoch, are_full=all(map(_is_full, members.usable())))
        try:
            reply = await holder.run(inner)
        except BaseException as error:
            holder.release(Outcome.ERROR, error.output if isinstance(error, Failure) else None)
            raise
        if not reply.is_error:
            holder.answered(reply.output or Output())

        def ended(ending: Outcome) -> None:
            own = reply.outcome if ending is Outcome.FALLBACK else ending  # to this upstream, a call like any other
            holder.release(Outcome.ERROR if reply.is_error else own, reply.output)

        if reply.is_session and isinstance(limiter.limit, AutoLimit):  # which could learn nothing from it, nor grow
            limiter.release(slot, now())
        elif reply.is_session and context.wire is WireProtocol.GRPC:
            # Triton's stream may stay open unused, and would keep every other call from its slot.
            timer = Timer(context.deadline_at, lambda: limiter.release(slot, now()))
            reply.on_close(lambda _: timer.cancel())
        if reply.stream is not None:
            reply.on_close(ended)
            return reply
        had_waiters = bool(limiter.queue)
        ended(reply.outcome)
        if had_waiters:
            await asyncio.sleep(0)  # the server is idle until the next call is sent, so that goes before this answer
        return reply

    return limited


def _is_full(replica: Replica) -> bool:
    """Whether the gateway's own calls are more than the replica runs at once.

    A queue of other callers alone does not count, or they would get all of the replica.
    """
    load = replica.server_load(now())
    return load is not None and load.waiting > load.others


def shed(call: Call, code: ErrorCode, cause: str, retry_after_s: float) -> Shed:
    call.trace.decide("shed", cause)
    call.trace.left_queue_at, call.trace.met_limit = now(), True
    return Shed(code, cause, retry_after_s)


class _QueuedCall:
    def __init__(self, call: Call, forecast: QueueForecast, give_up_at: float) -> None:
        self._call, self._forecast, self._limiter = call, forecast, forecast.limiter
        self._rank = self._limiter.queue.rank_of(call.context.priority, call.context.progress, call.context.tenant)
        self._since, self._give_up_at = now(), give_up_at
        self._woken = asyncio.Event()

    async def for_slot(self, *, diverts: bool) -> Slot:
        limiter, forecast, rank, patience_s = self._limiter, self._forecast, self._rank, self._give_up_at - now()
        wait_s = limiter.wait_s(rank, now(), behind_equals=not limiter.queue.is_standing(rank, now()))
        is_hopeless = wait_s > _DOUBT * patience_s or (diverts and forecast.is_crowded(rank, now()))
        if patience_s <= 0 or (is_hopeless and not limiter.may_preempt(rank.priority)):
            raise self._shed("queue_too_long", "no slot would be free in time")
        burst_s = forecast.burst_s(now(), patience_s)
        short_queue_s = burst_s / 2 * limiter.size_for(rank.priority)
        waiter = Waiter(rank, self._give_up_at, now() + burst_s, short_queue_s, forecast.work_s(now()), self._woken.set)
        limiter.join(waiter, now())
        try:
            await self._preempt_if_need_be(waiter)
            was_woken = await self._sleep_until(self._give_up_at)
        except BaseException:
            if (unused := limiter.leave(waiter)) is not None:
                limiter.release(unused, now())
            self._call.trace.left_queue_at = now()
            raise
        if (slot := limiter.leave(waiter)) is not None:
            self._call.trace.decide("queued", f"{(now() - self._since) * 1000:.0f} ms for a slot of {limiter.name}")
            self._call.trace.met_limit = True
            return slot
        if was_woken and now() < self._give_up_at:
            raise self._shed("queue_full", "its queue was full")
        raise self._shed("queue_timeout", "no slot was free in time")

    async def _preempt_if_need_be(self, waiter: Waiter) -> None:
        """Preempts at the last moment that lets this call finish, or at once while that is not known."""
        limiter, context, longest_s = self._limiter, self._call.context, self._forecast.longest_hold_s(now())
        at = now() if longest_s is None else min(context.deadline_at, context.first_due_at) - with_headroom(longest_s)
        at = min(at, self._give_up_at - with_headroom(0))  # `tokens.min` may ask for more than answers have taken
        while at < self._give_up_at and limiter.may_preempt(context.priority) and not await self._sleep_until(at):
            if limiter.preempt(waiter, now()):
                self._call.trace.decide("preempt", f"took a slot of {limiter.name} from a generation of lower priority")
            at = now() + _LOOK_AGAIN_S

    async def _sleep_until(self, at: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(at):
                await self._woken.wait()
        return self._woken.is_set()

    def _shed(self, code: ErrorCode, why: str) -> Shed:
        limiter, priority = self._limiter, self._rank.priority
        self._forecast.saw_turned_away(self._rank, now())
        load = f"{len(limiter.slots)} of {limiter.limit.value} slots in use and {len(limiter.queue)} waiting"
        cause = f"{limiter.name} is overloaded, with {load}: for this call of {priority.word} priority, {why}."
        return shed(self._call, code, cause, limiter.wait_s(self._rank, now()))


class _SlotHolder(MonitoredCall):
    """One call's time in its slot, and what that teaches an automatic limit."""

    def __init__(
        self,
        call: Call,
        budget: StageBudget,
        loop_lag: LoopLag,
        slot: Slot,
        queue_forecast: QueueForecast,
        forecast: Forecast,
    ) -> None:
        super().__init__(call, budget, loop_lag)
        self._slot, self._queue_forecast, self._limit = slot, queue_forecast, queue_forecast.limiter.limit
        # The forecast is one stage's for one model, so it also keeps their baselines apart in the limit.
        self._forecast, self._wait = forecast, forecast.wait_kind(call)

    def offer_cut(self, cut: Callable[[], bool]) -> None:
        self._slot.cut = cut

    def learn(self, signal: HealthSignal) -> None:
        if signal is HealthSignal.OVERLOADED or signal in TIMEOUTS:
            self._limit.saw_overload(self._slot.epoch)

    def answered(self, output: Output) -> None:
        waited_s = (output.first_token_at or now()) - self.sent_at
        epoch, kind = self._slot.epoch, (self._forecast, self._wait)
        if output.has_tokens or self._wait is WaitKind.PLAIN:
            allowed_s = self.thresholds.first_token_s if output.has_tokens else self.thresholds.budget_s
            self._limit.saw_latency(epoch, kind, waited_s, allowed_s)
        elif output.tokens:  # all of a text mostly measures its length
            self._limit.saw_latency(epoch, (kind, "whole"), waited_s / output.tokens)

    def release(self, outcome: Outcome, output: Output | None) -> None:
        if outcome in (Outcome.OK, Outcome.PARTIAL) and self._wait is not WaitKind.OPENING:
            self._queue_forecast.holds.saw(now(), now() - self.entered_at)
        if output is not None and output.s_per_token is not None:
            affordable_s = self._affordable_pace_s(outcome, output)
            self._limit.saw_pace(self._slot.epoch, (self._forecast, "pace"), output.s_per_token, affordable_s)
        self._queue_forecast.limiter.release(self._slot, now())

    def _affordable_pace_s(self, outcome: Outcome, output: Output) -> float:
        """The slowest pace at which this answer would have come whole; 0 if it did not, or no budget covers it."""
        if outcome is not Outcome.OK or self.call.context.is_charged_to_first_token or output.first_token_at is None:
            return 0
        return (self.thresholds.budget_s - (output.first_token_at - self.entered_at)) / (output.tokens or 1)
