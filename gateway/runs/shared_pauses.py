"""The pauses of a run's clock, in the store: the call after a stream may come to another gateway."""

import asyncio
import math
from typing import Any

from gateway.core import Trace, now
from gateway.runs.pauses import Pauses, pause_of
from gateway.store.connection import Link

_LONGEST_STREAM_MS = 3_600_000  # chosen: for how long a killed gateway's stream counts as going on

# Times are in microseconds by the store's own clock, and travel as ages.
_TELL = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local ended = ARGV[3] == '' and '' or string.format('%.0f', now - ARGV[3])
if redis.call('HLEN', KEYS[1]) < 1024 or redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f', now - ARGV[2]) .. ' ' .. ended)
end
local open = false
for _, span in ipairs(redis.call('HVALS', KEYS[1])) do open = open or span:sub(-1) == ' ' end
redis.call('PEXPIRE', KEYS[1], open and ARGV[5] or ARGV[4])
"""
_READ = """
local time = redis.call('TIME')
local now, ages = time[1] * 1000000 + time[2], {}
for _, span in ipairs(redis.call('HVALS', KEYS[1])) do
  local began, ended = span:match('(%d+) (%d*)')
  table.insert(ages, {now - began, ended == '' and -1 or now - ended})
end
return ages
"""


class SharedPauses:
    def __init__(self, link: Link, pipeline: str, memory_s: float) -> None:
        self._link, self._pipeline, self._memory_ms = link, pipeline, int(memory_s * 1000)

    def tell(self, trace: Trace) -> None:
        """Writes a stream's pause to the store, at its first token and again at its end."""
        if (pause := pause_of(trace)) is not None:
            ages_us = (int((now() - at) * 1e6) if at < math.inf else "" for at in pause)
            values = repr(trace.context.started_unix), *ages_us, self._memory_ms, _LONGEST_STREAM_MS
            self._link.ask("EVAL", _TELL, 1, self._key(trace.context.budget_id), *values)

    def fetch(self, run_id: str, pauses: Pauses) -> asyncio.Future[Any]:
        def answered(answer: asyncio.Future[Any]) -> None:
            at = now()
            if (ages_us := answer.result()) is None:  # nobody would say when an open one ends
                pauses.elsewhere = [(start, min(end, at)) for start, end in pauses.elsewhere]
            else:
                pauses.elsewhere = [(at - old / 1e6, math.inf if new < 0 else at - new / 1e6) for old, new in ages_us]

        answer = self._link.ask("EVAL", _READ, 1, self._key(run_id))
        answer.add_done_callback(answered)
        return answer

    def _key(self, run_id: str) -> str:
        return f"{self._link.prefix}:pauses:{self._pipeline}:{run_id}"
