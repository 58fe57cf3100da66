"""Seeded randomness for the simulated servers: how long a request takes, and which ones straggle."""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from cachetools import LRUCache
from fastapi import Request


@dataclass(frozen=True)
class Latency:
    median_ms: float
    straggler_share: float
    straggler_ms: tuple[float, float]

    def draw(self, rng: Random) -> "Delay":
        work_ms = rng.lognormvariate(math.log(self.median_ms), 0.3)
        queue_ms = rng.uniform(*self.straggler_ms) if rng.random() < self.straggler_share else 0
        return Delay(queue_ms / 1000, work_ms / 1000)


class Delay(NamedTuple):
    queue_s: float  # a straggler's extra time, which the server reports as waiting
    work_s: float


class Chance:
    """Seeds a random generator from each request's X-Request-Id, so that two set-ups can be compared."""

    def __init__(self, seed: int, server: str) -> None:
        self._seed, self._server = seed, server
        self._shared = Random(f"{seed}/{server}")
        self._times_seen: LRUCache[str, int] = LRUCache(10_000)

    def of_answer(self, request: Request) -> Random:
        """Return the generator for the answer's length, which is the same on every server."""
        request_id = request.headers.get("x-request-id")
        return self._shared if request_id is None else Random(f"{self._seed}/{request_id}")

    def of_timing(self, request: Request) -> Random:
        """Return the generator for the request's timing, which is new each time that it is sent again."""
        if (request_id := request.headers.get("x-request-id")) is None:
            return self._shared
        times = self._times_seen[request_id] = self._times_seen.get(request_id, 0) + 1
        return Random(f"{self._seed}/{self._server}/{request_id}/{times}")
