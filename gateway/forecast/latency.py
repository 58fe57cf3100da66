"""How long an upstream takes over one kind of call, and so whether a call is worth sending."""

import math

from gateway.forecast.window import Window

_MIN_SAMPLES, _MEDIAN_SAMPLES = 10, 21  # chosen: the median ignores outliers, and follows a change within 11 calls
_PROBE_EVERY_S = 3.0  # chosen: a diversion ends within seconds, and few calls are spent on probes
_RECOVERED_RATIO = 0.8  # chosen: a probe this far under the median is more than jitter
_SLOW_QUANTILE = 0.95  # chosen: the highest that a window of 100 samples gives reliably
_TIMEOUT_FACTOR, _TIMEOUT_DECAY = 1.5, 0.95  # chosen: grows in a few timeouts, and halves in 14 completed calls
_HEADROOM, _TIMER_SLACK_S = 1.25, 0.003  # chosen: for variation between calls, and for timers with 1 ms steps


def with_headroom(took_s: float) -> float:
    """The time to set aside for work that has taken `took_s` before."""
    return _HEADROOM * took_s + _TIMER_SLACK_S


class Probes:
    """An estimate that turns calls away gets no new samples, so a few must pass."""

    def __init__(self) -> None:
        self._refusing_since = math.inf

    @property
    def is_refusing(self) -> bool:
        return self._refusing_since < math.inf

    def refuses(self, now: float, *, fits: bool) -> bool:
        """Whether to refuse a call. While none fits, one is let through as a probe every few seconds."""
        if fits:
            self._refusing_since = math.inf
            return False
        if now - self._refusing_since >= _PROBE_EVERY_S:
            self._refusing_since = now
            return False
        self._refusing_since = min(self._refusing_since, now)
        return True


class LatencyEstimate:
    def __init__(self, guess_s: float | None = None) -> None:
        self._guess_s = guess_s
        self._completed = Window()
        self.probes = Probes()
        self._too_short_s = 0.0

    def saw(self, now: float, took_s: float) -> None:
        self._reset_if_recovered(now, took_s)
        self._completed.add(now, took_s)
        self._too_short_s *= _TIMEOUT_DECAY

    def saw_at_most(self, now: float, took_s: float) -> None:
        """Record an upper bound, such as the time for a whole text whose first token was not seen."""
        self._reset_if_recovered(now, took_s)
        self._guess_s = None if self._guess_s is None else min(self._guess_s, took_s)

    def saw_too_short(self, allowed_s: float) -> None:
        """Record a timeout, which is a lower bound. It leaves no sample, so it raises `slow_s` directly."""
        self._too_short_s = allowed_s

    def _reset_if_recovered(self, now: float, took_s: float) -> None:
        """Drop the samples if a probe is much faster than the median, since diverted calls bring no new ones."""
        if self.probes.is_refusing and took_s < _RECOVERED_RATIO * (self.typical_s(now) or 0):
            self._completed, self._guess_s = Window(), None

    def typical_s(self, now: float) -> float | None:
        latest = self._completed.latest(now, _MEDIAN_SAMPLES)
        if len(latest) >= _MIN_SAMPLES:
            self._guess_s = None
            return latest[len(latest) // 2]
        return None if self._guess_s is None else min([self._guess_s, *latest])

    def slow_s(self) -> float | None:
        """The p95 of completed calls, however old, or more after a recent timeout."""
        if len(self._completed) < _MIN_SAMPLES:
            return None
        return max(self._completed.quantile(_SLOW_QUANTILE), _TIMEOUT_FACTOR * self._too_short_s)

    def latest_start_s(self, span_s: float) -> float:
        """How far into `span_s` such work can start and still finish; halfway while nothing is known."""
        slow_s = self.slow_s()
        return span_s / 2 if slow_s is None else span_s - with_headroom(slow_s)
