"""Estimates how long each logged call would have taken. The time of a call that was stopped is right-censored."""

from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from gateway.analysis.calls import Logged
from gateway.runs.result import Result

Times = NDArray[numpy.float64]

# After these, more time would have given a whole answer. After any other it would not.
_OUT_OF_TIME = (None, "deadline_exceeded", "no_time_left", "too_little_time", "overtaken", "no_answer_text")
_TAIL_FROM = 0.8  # the quantile at which the tail begins; chosen: leaves a fifth of the calls to fit it to
_UNKNOWN_TAIL, _HEAVIEST_TAIL = 0.7, 2.0  # 1 / Pareto's alpha; chosen: a heavy default, and a cap for wild fits


def was_stopped(call: Logged) -> bool:
    """Return whether the call ran out of time, so that its logged time is only a lower bound."""
    is_guards_doing = call.outcome == "filtered" or (call.is_check and call.outcome == "cancelled")
    had_time = is_guards_doing or call.result is Result.WHOLE or call.outcome in ("ok", "error")
    return not had_time and call.error in _OUT_OF_TIME


def was_lost(call: Logged) -> bool:
    """Return whether the call failed or was degraded in a way that no budget would have prevented."""
    return call.result is not Result.WHOLE and not was_stopped(call)


@dataclass
class Needs:
    """The times that one stage's calls needed, in the order of the calls."""

    ms: Times
    usable_ms: Times  # without the lost calls
    stopped_share: float

    def percentile(self, share: float) -> float:
        return float(numpy.quantile(self.usable_ms, share, method="inverted_cdf"))


def needs_of(calls: list[Logged], rng: numpy.random.Generator) -> Needs:
    """Estimate the calls' needed times. Those of stopped calls are drawn from a Pareto tail fitted with censoring."""
    times_ms = numpy.array([max(call.elapsed_ms, 0.001) for call in calls], float)
    stopped, lost = (numpy.array([holds(call) for call in calls]) for holds in (was_stopped, was_lost))
    if stopped.any():
        whole_ms = times_ms[~stopped & ~lost]
        tail_ms = numpy.quantile(whole_ms, _TAIL_FROM) if whole_ms.size else times_ms[stopped].max()
        in_tail = (times_ms >= tail_ms) & ~lost
        ended = (in_tail & ~stopped).sum()
        heaviness = numpy.log(times_ms[in_tail] / tail_ms).sum() / ended if ended >= 5 else _UNKNOWN_TAIL
        far = stopped & in_tail
        times_ms[far] *= numpy.exp(rng.exponential(numpy.clip(heaviness, 0.02, _HEAVIEST_TAIL), far.sum()))
        # One that was stopped early, in a run that was late, is like any call that took longer than that.
        near, known_ms = stopped & ~in_tail, numpy.sort(times_ms[(~stopped & ~lost) | far])
        above = numpy.minimum(numpy.searchsorted(known_ms, times_ms[near]), known_ms.size - 1)
        times_ms[near] = known_ms[rng.integers(above, known_ms.size)]
    return Needs(times_ms, times_ms if lost.all() else times_ms[~lost], float(stopped.mean()))
