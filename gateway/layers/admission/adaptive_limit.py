"""How many calls an upstream may have at once: a number, or found from how its latency answers to load.

The automatic limit grows while latency stays near its baseline, and shrinks in proportion once it does not. A baseline
that only aged would creep up under a lasting overload. So now and then the limit is halved for one window, and the
baseline is measured again there.
"""

import math
from collections.abc import Hashable
from statistics import median, quantiles

_FIRST, _LEAST, _MOST = 4, 2, 1000
_TOLERANCE, _LEAST_TOLERANCE, _CLEARLY_IDLE = 1.5, 1.1, 1.2
_FEWEST_SAMPLES, _MOST_SAMPLES = 20, 200
_WINDOWS_BETWEEN_DIPS = 30
_TOO_MANY_LOST = 0.1
_FASTER = 0.75
_PRECISION = 0.08  # of a window's median
_HARMLESS_SHARE = 0.1  # of the time allowed
_FITTING_SHARE, _MOST_STRETCH = 0.75, 4


class Limit:
    """A fixed one."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.epoch = 0

    def saw_load(self, in_use: int) -> None:
        pass

    def saw_latency(self, epoch: int, kind: Hashable, took_s: float, allowed_s: float = math.inf) -> None:
        """Each `kind` of wait has its own baseline."""

    def saw_pace(self, epoch: int, kind: Hashable, s_per_token: float, affordable_s: float) -> None:
        """`affordable_s` is the slowest pace at which the answer would have fitted its budget."""

    def saw_overload(self, epoch: int) -> None:
        """A refusal by the server, or a timeout after a fair allowance."""


class AutoLimit(Limit):
    def __init__(self, reserve: int) -> None:
        super().__init__(_FIRST + reserve)
        self._least = _LEAST + reserve
        self._baselines_s: dict[Hashable, float] = {}
        self._allowed_s: dict[Hashable, float] = {}
        self._is_starting, self._was_too_high = True, False
        self._last_good = self.value
        self._before_dip: int | None = None
        self._until_dip = _WINDOWS_BETWEEN_DIPS
        self._begin_window()

    def _begin_window(self) -> None:
        self._samples_s: dict[Hashable, list[float]] = {}
        self._affordable_s: dict[Hashable, list[float]] = {}
        self._count = self._lost = self._peak = 0

    def saw_load(self, in_use: int) -> None:
        self._peak = max(self._peak, in_use)

    def saw_latency(self, epoch: int, kind: Hashable, took_s: float, allowed_s: float = math.inf) -> None:
        if epoch == self.epoch:  # an older call met another limit
            self._samples_s.setdefault(kind, []).append(max(took_s, 1e-6))
            self._allowed_s[kind] = allowed_s
            self._counted()

    def saw_pace(self, epoch: int, kind: Hashable, s_per_token: float, affordable_s: float) -> None:
        if epoch == self.epoch:
            self._affordable_s.setdefault(kind, []).append(affordable_s)
        self.saw_latency(epoch, kind, s_per_token)

    def saw_overload(self, epoch: int) -> None:
        if epoch == self.epoch:
            self._lost += 1
            self._counted()

    def _counted(self) -> None:
        self._count += 1
        extra = self._count - max(2 * self.value, _FEWEST_SAMPLES)
        if extra < 0 or extra % 10:
            return
        fewest = self._count / (2 * len(self._samples_s) + 2)
        counted = {kind: each for kind, each in self._samples_s.items() if len(each) >= fewest}
        is_losing = self._lost > _TOO_MANY_LOST * self._count
        if self._count < _MOST_SAMPLES and not (is_losing or all(map(_is_precise, counted.values()))):
            return
        medians_s = {kind: median(each) for kind, each in counted.items()}
        value = max(min(self._after_losses() if is_losing else self._next(medians_s), _MOST), self._least)
        if value != self.value:
            self.value, self.epoch = value, self.epoch + 1
        self._begin_window()

    def _after_losses(self) -> int:
        self._is_starting, self._before_dip = False, None
        return int(self.value * (0.5 if 2 * self._lost > self._count else 0.9))

    def _next(self, medians_s: dict[Hashable, float]) -> int:
        # A baseline that has fallen by much may have further to fall, so it is soon measured again.
        is_faster = any(each_s < _FASTER * self._baselines_s.get(kind, 0) for kind, each_s in medians_s.items())
        self._until_dip = min(self._until_dip, 2) if is_faster else self._until_dip
        if self._before_dip is not None:
            self._baselines_s |= medians_s
            self._last_good, self._before_dip = self._before_dip, None
            return self._last_good
        is_idle = 2 * self._peak <= self.value
        for kind, median_s in medians_s.items():
            baseline_s = self._baselines_s.get(kind, median_s)
            self._baselines_s[kind] = baseline_s + (median_s - baseline_s) * 0.3 * (is_idle or median_s < baseline_s)
        if is_idle:
            return self.value
        value = self._by_gradient(medians_s)
        self._until_dip -= 1
        # A limit that has halved and still does not help suggests that the server itself has become slower.
        if self._until_dip <= 0 or 2 * self.value <= self._last_good > value < self.value:
            self._until_dip, self._before_dip = _WINDOWS_BETWEEN_DIPS, self.value
            return (self.value + 1) // 2
        return value

    def _by_gradient(self, medians_s: dict[Hashable, float]) -> int:
        # A batch that has grown slows everything on its GPU alike. Only a wait beyond that is a queue.
        stretch = max([1, *(medians_s.get(kind, 0) / self._baselines_s.get(kind, 1) for kind in self._affordable_s)])
        gradient = min((self._tolerated_s(kind, stretch) / each_s for kind, each_s in medians_s.items()), default=1)
        is_lasting, self._was_too_high = self._was_too_high, gradient < 1
        if gradient < 1:
            self._is_starting = False
            # One call too many can double the wait for a first token, so the first step back is a small one.
            return int(self.value * max(gradient, 0.5 if is_lasting else 0.9))
        self._last_good = self.value
        if self._peak < self.value:
            return self.value
        if any(median_s > _CLEARLY_IDLE * self._baselines_s[kind] for kind, median_s in medians_s.items()):
            return self.value + max(int(self.value * min((gradient - 1) / 2, 0.2)), 1)
        return math.ceil(self.value * (1.5 if self._is_starting else 1.2))

    def _tolerated_s(self, kind: Hashable, stretch: float) -> float:
        """A tight budget cannot spare half as much again, and a wait that is tiny beside the budget can spare more."""
        baseline_s, allowed_s = self._baselines_s[kind], self._allowed_s[kind]
        if paces_s := sorted(self._affordable_s.get(kind, ())):  # slower tokens do no harm while nearly all answers fit
            fitting_s = _FITTING_SHARE * paces_s[len(paces_s) // 10]
            return max(_TOLERANCE * baseline_s, min(fitting_s, _MOST_STRETCH * baseline_s))
        harmless_s = min(_HARMLESS_SHARE * allowed_s, 2 * baseline_s) if allowed_s < math.inf else 0
        tolerated_s = min(stretch * max(_TOLERANCE * baseline_s, baseline_s + harmless_s), (baseline_s + allowed_s) / 2)
        return max(tolerated_s, _LEAST_TOLERANCE * baseline_s)


def _is_precise(samples_s: list[float]) -> bool:
    """Calls that vary much need a longer window, or chance would move the limit."""
    if len(samples_s) < 4:
        return True
    low_s, _, high_s = quantiles(samples_s, method="inclusive")
    return 0.93 * math.log(high_s / low_s) / math.sqrt(len(samples_s)) <= _PRECISION  # the median's standard error
