"""How long an upstream takes over one kind of call, and so whether a call is worth sending."""

import math

from gateway.forecast.window import Window

_FEWEST_SAMPLES = 10
_NEWEST = 21
_PROBE_EVERY_S = 3.0


def with_headroom(took_s: float) -> float:
    """The time to set aside for work that has taken this long: a quarter more, and 3 ms for a late timer."""
    return 1.25 * took_s + 0.003


class LatencyEstimate:
    def __init__(self, guess_s: float | None = None) -> None:
        self._guess_s = guess_s
        self._completed = Window()
        self._refusing_since = math.inf
        self._too_short_s = 0.0

    def saw(self, now: float, took_s: float) -> None:
        self._reconsider(now, took_s)
        self._completed.add(now, took_s)
        self._too_short_s *= 0.95

    def saw_at_most(self, now: float, took_s: float) -> None:
        """Such as the time for a whole text, whose first token was not seen."""
        self._reconsider(now, took_s)
        self._guess_s = None if self._guess_s is None else min(self._guess_s, took_s)

    def saw_too_short(self, allowed_s: float) -> None:
        """A call that ran out of time leaves no sample, so without this it would always be started too late."""
        self._too_short_s = allowed_s

    def _reconsider(self, now: float, took_s: float) -> None:
        """One answer far faster than the rest ends a diversion, which would otherwise starve the estimate."""
        if self._refusing_since < math.inf and took_s < 0.8 * (self.typical_s(now) or 0):
            self._completed, self._guess_s = Window(), None

    def typical_s(self, now: float) -> float | None:
        latest = self._completed.latest(now, _NEWEST)
        if len(latest) >= _FEWEST_SAMPLES:
            self._guess_s = None
            return latest[len(latest) // 2]
        return None if self._guess_s is None else min([self._guess_s, *latest])

    def slow_s(self) -> float | None:
        """What nearly all calls have needed, however long ago."""
        if len(self._completed) < _FEWEST_SAMPLES:
            return None
        return max(self._completed.quantile(0.95), 1.5 * self._too_short_s)

    def refuses(self, now: float, *, fits: bool) -> bool:
        """While no call fits, one goes through now and then to see whether that is still so."""
        if fits:
            self._refusing_since = math.inf
            return False
        if now - self._refusing_since >= _PROBE_EVERY_S:
            self._refusing_since = now
            return False
        self._refusing_since = min(self._refusing_since, now)
        return True
