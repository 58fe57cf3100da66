"""Runs in the store. The first gateway to see one sets its clock and reports it; others send it their calls."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from gateway.core.clock import now
from gateway.core.outcome import Outcome
from gateway.core.trace import Trace
from gateway.runs.run import ELSEWHERE, MAX_LISTED_CALLS, Run
from gateway.runs.shared_pauses import SharedPauses
from gateway.store.link import Link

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


class Clock(NamedTuple):
    token: str
    started_at: float
    had_s: float
    margin_s: float | None  # None unless it began at an entry route


class SharedRuns:
    def __init__(self, link: Link, pipeline: str, memory_s: float) -> None:
        self.link, self._memory_ms = link, int(memory_s * 1000)
        self.pauses = SharedPauses(link, pipeline, memory_s)

    def claim(self, run: Run, then: Callable[[Clock], None], *, may_restart: bool) -> asyncio.Future[Any]:
        """`then` gets the clock of whichever run has this id: this one, unless another gateway was first."""
        age_us, had_us = (int(s * 1e6) for s in (now() - run.started_at, run.deadline_at - run.started_at))
        margin_us = int(run.margin_s * 1e6) if run.is_entered else -1
        asked_at, values = now(), (run.token, age_us, had_us, self._memory_ms, int(may_restart), margin_us)

        def answered(answer: asyncio.Future[Any]) -> None:
            if answer.result() is not None:
                token, age_us, had_us, margin_us = answer.result()
                # A late answer was given at some time since. The earliest errs on the side of the deadline.
                given_at = max(asked_at, now() - self.link.timeout_s)
                then(
                    Clock(
                        token.decode(),
                        given_at - age_us / 1e6,
                        had_us / 1e6,
                        None if margin_us < 0 else margin_us / 1e6,
                    )
                )

        answer = self.link.ask("EVAL", _CLAIM, 1, self._key(run), *values)
        answer.add_done_callback(answered)
        return answer

    def end(self, run: Run) -> None:
        self.link.ask("EVAL", _END, 1, self._key(run), run.token)

    def tell(self, run: Run, trace: Trace, *, is_last_stage: bool) -> None:
        times_s = trace.started_at - run.started_at, trace.elapsed_s, trace.allowance_s
        how = trace.outcome, trace.status, trace.error, trace.apologised, trace.observed
        call = orjson.dumps([trace.stage, *times_s, *how, is_last_stage])
        self.link.ask("EVAL", _TELL, 1, self._calls_key(run), call, self._memory_ms, 4 * MAX_LISTED_CALLS)

    def collect(self, run: Run, then: Callable[[list[tuple[Trace, bool]]], None]) -> None:
        """`then` gets what other gateways have told since the last time, and whether each was of a last stage."""
        if run.pauses is not None:
            self.pauses.fetch(run.id, run.pauses)
        answer = self.link.ask("EVAL", _TAKE, 1, self._calls_key(run))
        answer.add_done_callback(lambda _: then(_read(run, answer.result() or [])))

    def _key(self, run: Run) -> str:
        return f"{self.link.prefix}:run:{run.pipeline}:{run.id}"

    def _calls_key(self, run: Run) -> str:
        return f"{self.link.prefix}:calls:{run.token}"


def _read(run: Run, told: list[bytes]) -> list[tuple[Trace, bool]]:
    calls = []
    for raw in told:
        with contextlib.suppress(ValueError, TypeError):  # from another release, perhaps
            stage, after_s, took_s, allowed_s, outcome, status, error, apologised, observed, is_last, *_ = orjson.loads(
                raw
            )
            trace = Trace(run.started_at + after_s, run.started_unix + after_s, run.pipeline, str(stage))
            trace.allowance_s, trace.ended_at, trace.observed = float(allowed_s), trace.started_at + took_s, observed
            trace.outcome, trace.status, trace.error, trace.apologised = (
                Outcome(outcome),
                int(status),
                error,
                apologised,
            )
            trace.budget_id, trace.linked, trace.run_started_at = run.id, True, run.started_at
            trace.decide(ELSEWHERE, "another gateway had this call, and its log has the details")
            calls.append((trace, bool(is_last)))
    return calls
