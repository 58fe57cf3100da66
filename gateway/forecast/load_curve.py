"""How a replica's time per token rises with the calls that it has in flight.

With continuous batching each further sequence adds about the same to every step, so the curve is a line:
`time alone * (1 + slope * (load - 1))`. The time alone follows a slow spell quickly, and the slope changes slowly.
"""

import math
from collections import deque
from statistics import median

from gateway.forecast.samples import MEMORY_S

_RECENT_SAMPLES = 7  # chosen: their median ignores a caller that reads slowly, and follows a change within four
_FIRST_WEIGHT = 0.5  # chosen: of a slope of 0, which the first change of load outweighs
_DECAY = 0.99  # chosen: the slope rests on about the last hundred changes of load


class LoadCurve:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)  # other calls, and time per token
        self._sampled_at = -math.inf
        self._rise, self._run = 0.0, _FIRST_WEIGHT

    def saw(self, now: float, load: float, s_per_token: float) -> None:
        others = max(load - 1, 0)
        if now - self._sampled_at > MEMORY_S:
            self._recent.clear()
        if self._recent:
            self._compare(*self._recent[-1], others, s_per_token)
        self._recent.append((others, s_per_token))
        self._sampled_at = max(now, self._sampled_at)

    def _compare(self, others_before: float, before_s: float, others: float, after_s: float) -> None:
        """Fits the slope to neighbouring samples. A fit to all would blame load for the slow spell that caused it."""
        weight = math.copysign(min(abs(others - others_before), 1), others - others_before) * 2 / (before_s + after_s)
        decay = _DECAY if weight else 1
        self._rise = decay * self._rise + weight * (after_s - before_s)
        self._run = decay * self._run + weight * (before_s * others - after_s * others_before)

    @property
    def slope(self) -> float:
        """From 0, for a server that load does not slow, to 1, for one whose calls take turns."""
        return 0.0 if self._rise <= 0 else self._rise / max(self._run, self._rise)

    def s_per_token(self, now: float, load: int) -> float | None:
        """None if the last minute has shown nothing."""
        if now - self._sampled_at > MEMORY_S:
            return None
        slope = self.slope
        return median(each_s / (1 + slope * others) for others, each_s in self._recent) * (1 + slope * (load - 1))
