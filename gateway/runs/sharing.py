"""Runs in the store. The first gateway to see one sets its clock and reports it; others send it their calls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from gateway.core import Context, Outcome, Trace, now
from gateway.runs.clock import RunClock
from gateway.runs.shared_pauses import SharedPauses
from gateway.store.connection import Link

# Times are in microseconds by the store's own clock, so the gateways' clocks need not agree.
_CLAIM = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local run = redis.call('HMGET', KEYS[1], 'token', 'start', 'had', 'ended', 'margin')
if run[1] and not (run[4] and ARGV[5] == '1') then
  return {run[1], now - run[2], tonumber(run[3]), tonumber(run[5])}
end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'token', ARGV[1], 'start', string.format('%.0f', now - ARGV[2]), 'had', ARGV[3])
redis.call('HSET', KEYS[1], 'margin', ARGV[6])
redis.call('PEXPIRE', KEYS[1], ARGV[4])
return {ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[6])}
"""
_END = "if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call('HSET', KEYS[1], 'ended', 1) end"
_TELL = """
if redis.call('LLEN', KEYS[1]) < tonumber(ARGV[3]) then redis.call('RPUSH', KEYS[1], ARGV[1]) end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
_TAKE = "local calls = redis.call('LRANGE', KEYS[1], 0, -1) redis.call('DEL', KEYS[1]) return calls"


_MAX_TOLD = 1024  # calls of one run that wait in the store: a memory bound

Told = list[tuple[Trace, bool]]  # other gateways' calls, and whether each was of a last stage


class StoredClock(NamedTuple):
    token: str
    started_at: float
    had_s: float
    margin_s: float | None  # None unless it began at an entry route


class RunStore:
    """One pipeline's part of the store."""

    def __init__(self, link: Link, pipeline: str, memory_s: float) -> None:
        self.link, self.pipeline, self.memory_ms = link, pipeline, int(memory_s * 1000)
        self.pauses = SharedPauses(link, pipeline, memory_s)


@dataclass(slots=True, eq=False)
class RunSharing:
    """One run's dealings with the store. With no store, the run is this gateway's alone and these do nothing."""

    store: RunStore | None
    run_id: str
    token: str  # tells apart the runs of one id
    is_ours: bool = True  # this gateway reports it
    is_agreed: bool = False  # with the store
    claim: asyncio.Future[Any] | None = None  # while the store is being asked

    def offer(
        self, clock: RunClock, then: Callable[[StoredClock], None], *, is_entered: bool, may_restart: bool
    ) -> asyncio.Future[Any]:
        """Claims the id. `then` gets the clock of the run that has it: this one, unless another was first."""
        assert self.store is not None
        link, asked_at, margin_us = self.store.link, now(), int(clock.margin_s * 1e6) if is_entered else -1
        times_us = int((asked_at - clock.started_at) * 1e6), int(clock.had_s * 1e6)

        def answered(answer: asyncio.Future[Any]) -> None:
            if answer.result() is not None:
                token, age_us, had_us, margin_us = answer.result()
                # A late answer was given at some time since. The earliest errs on the side of the deadline.
                started_at = max(asked_at, now() - link.timeout_s) - age_us / 1e6
                then(StoredClock(token.decode(), started_at, had_us / 1e6, None if margin_us < 0 else margin_us / 1e6))

        values = self.token, *times_us, self.store.memory_ms, int(may_restart), margin_us
        answer = link.ask("EVAL", _CLAIM, 1, self._key(self.store), *values)
        answer.add_done_callback(answered)
        return answer

    async def has_answered(self, budget_s: float) -> bool:
        """Waits a moment for the answer to its claim. False if none came."""
        if (claim := self.claim) is None or self.store is None:
            return True
        await self.store.link.wait_for(claim, budget_s)
        if claim.done() and self.claim is claim:
            self.claim = None
        return claim.done() and claim.result() is not None

    def end(self) -> None:
        if self.store is not None:
            self.store.link.ask("EVAL", _END, 1, self._key(self.store), self.token)

    def tell(self, trace: Trace, clock: RunClock, *, is_last_stage: bool) -> None:
        if (store := self.store) is not None:
            times_s = trace.context.started_at - clock.started_at, trace.elapsed_s, trace.context.allowance_s
            how = trace.outcome, trace.status, trace.error, trace.apologised, trace.context.observed
            check = trace.context.check_of, trace.context.is_charged
            call = orjson.dumps([trace.context.stage, *times_s, *how, is_last_stage, *check])
            store.link.ask("EVAL", _TELL, 1, self._calls_key(store), call, store.memory_ms, _MAX_TOLD)

    def collect(self, clock: RunClock, then: Callable[[Told], None]) -> None:
        """`then` gets what other gateways have told since the last time."""
        if (store := self.store) is None:
            return then([])
        if clock.pauses is not None:
            store.pauses.fetch(self.run_id, clock.pauses)
        answer = store.link.ask("EVAL", _TAKE, 1, self._calls_key(store))
        return answer.add_done_callback(lambda _: then(list(self._read(store, clock, answer.result() or []))))

    def _key(self, store: RunStore) -> str:
        return f"{store.link.prefix}:run:{store.pipeline}:{self.run_id}"

    def _calls_key(self, store: RunStore) -> str:
        return f"{store.link.prefix}:calls:{self.token}"

    def _read(self, store: RunStore, clock: RunClock, told: list[bytes]) -> Iterator[tuple[Trace, bool]]:
        for raw in told:
            with contextlib.suppress(ValueError, TypeError):  # from another release, perhaps
                stage, after_s, took_s, allowed_s, outcome, status, error, apologised, *rest = orjson.loads(raw)
                observed, is_last, *check = rest
                context = Context(clock.started_at + after_s, clock.started_unix + after_s, observed=observed)
                context.pipeline, context.stage = store.pipeline, str(stage)
                context.check_of, context.is_charged, *_ = check or (None, True)
                context.budget_id, context.allowance_s = self.run_id, float(allowed_s)
                trace = Trace(context, linked=True, is_from_peer=True, run_started_at=clock.started_at)
                trace.status, trace.error, trace.apologised = int(status), error, apologised
                trace.decide("elsewhere", "another gateway had this call, and its log has the details")
                trace.finish(Outcome(outcome), context.started_at + took_s)
                yield trace, bool(is_last)
