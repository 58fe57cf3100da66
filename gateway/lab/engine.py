"""The timing of a simulated LLM: it writes more slowly the busier it is."""

import asyncio
from collections.abc import AsyncGenerator
from random import Random
from typing import NamedTuple

from cachetools import LRUCache

from gateway.core import now
from gateway.lab.randomness import Latency
from gateway.lab.server_metrics import VllmMetrics

_KV_CACHE_TOKENS = 2048  # chosen: small, so that the demo's load moves the gauge
_BLOCK_BYTES, _BYTES_PER_TOKEN = 64, 4  # chosen: blocks of 16 tokens, at the usual rough size of a token


class Speed(NamedTuple):
    first_token: Latency
    ms_per_token: float
    slowdown_per_call: float  # continuous batching: each further sequence makes every step a little longer
    slow_spell_s: tuple[float, float] = (0, 0)  # in each minute from its first call, it is three times slower


class Engine:
    def __init__(self, speed: Speed, metrics: VllmMetrics) -> None:
        self._speed, self._metrics = speed, metrics
        self._in_flight = self._held_tokens = 0
        self._first_call_at: float | None = None
        self._prefixes: LRUCache[int, bool] = LRUCache(64)
        metrics.kv_cache.set_function(lambda: min(self._held_tokens / _KV_CACHE_TOKENS, 1))

    async def write(self, prompt: bytes, tokens: list[str], rng: Random) -> AsyncGenerator[str]:
        metrics, arrived_at, held = self._metrics, now(), len(prompt) // _BYTES_PER_TOKEN + len(tokens)
        self._first_call_at = self._first_call_at or arrived_at
        self._look_up(prompt)
        self._in_flight += 1
        self._held_tokens += held
        try:
            queue_s, prefill_s = (part_s * self._slowdown() for part_s in self._speed.first_token.draw(rng))
            with metrics.waiting.track_inprogress():
                await asyncio.sleep(queue_s)
            due_at = first_at = arrived_at + queue_s + prefill_s
            with metrics.running.track_inprogress():
                for position, token in enumerate(tokens):
                    await asyncio.sleep(due_at - now())
                    if not position:
                        metrics.first_token.observe(queue_s + prefill_s)
                    metrics.tokens.inc()
                    yield token
                    metrics.between_tokens.observe(step_s := self._speed.ms_per_token / 1000 * self._slowdown())
                    due_at += step_s
            # Like the real one, it has no phase times for an answer that was aborted.
            metrics.queue.observe(queue_s)
            metrics.prefill.observe(prefill_s)
            metrics.decode.observe(max(now() - first_at, 0))
        finally:
            self._in_flight -= 1
            self._held_tokens -= held

    def _look_up(self, prompt: bytes) -> None:
        """Count the prompt's prefix-cache hits. They are only for the metrics, and save no time."""
        self._metrics.prefix_queries.inc(len(prompt) // _BYTES_PER_TOKEN)
        prefix = 0
        for start in range(0, len(prompt) - _BLOCK_BYTES + 1, _BLOCK_BYTES):
            prefix = hash((prefix, prompt[start : start + _BLOCK_BYTES]))
            if self._prefixes.get(prefix):
                self._metrics.prefix_hits.inc(_BLOCK_BYTES // _BYTES_PER_TOKEN)
            self._prefixes[prefix] = True

    def _slowdown(self) -> float:
        spell_from, spell_to = self._speed.slow_spell_s
        is_unwell = spell_from <= (now() - (self._first_call_at or 0)) % 60 < spell_to
        return (3 if is_unwell else 1) * (1 + self._speed.slowdown_per_call * (self._in_flight - 1))
