"""The luck of a simulated server: how long a request takes, and which ones straggle."""

import math
from dataclasses import dataclass
from random import Random

from fastapi import Request


@dataclass(frozen=True)
class Latency:
    median_ms: float
    straggler_share: float
    straggler_ms: tuple[float, float]

    def draw_s(self, luck: Random) -> float:
        delay_ms = luck.lognormvariate(math.log(self.median_ms), 0.3)
        if luck.random() < self.straggler_share:
            delay_ms += luck.uniform(*self.straggler_ms)
        return delay_ms / 1000


class Chance:
    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._shared = Random(seed)

    def of(self, request: Request) -> Random:
        """Requests with the same X-Request-Id meet the same luck, so that two set-ups can be compared."""
        request_id = request.headers.get("x-request-id")
        return self._shared if request_id is None else Random(f"{self._seed}/{request_id}")
