"""The settings with which a stage's breaker stays closed on the logged traffic."""

from random import Random
from typing import NamedTuple

import numpy

from gateway.analysis.tuning.censored_times import Times, was_lost
from gateway.analysis.tuning.replay import Replay
from gateway.analysis.tuning.split import rounded
from gateway.layers.resilience.breaker_state import Breaker
from gateway.plan.compile import slow_thresholds
from gateway.plan.schedule import Schedule
from gateway.plan.schema.pipeline import Stage
from gateway.upstreams.health_signal import HealthSignal

_MARGIN = 1.2  # chosen: allows for the same traffic on another day
_NEVER_SLOW = 1.3  # times the allowance: with a mark that high, not even a timeout counts as slow
_SHARES = (0.995, 0.999, 1)  # quantiles to try as slow_ms; chosen: all leave under the 1% of slow calls that opens it
_MIN_CALLS = (50, 100, 200, 500)  # values to try; chosen: round steps above the default of 20


class Settings(NamedTuple):
    slow_ms: float
    min_calls: int


def stated_settings(stage: Stage, times: Schedule) -> Settings:
    assert stage.breaker is not None
    return Settings(round(slow_thresholds(stage, times).slow_s * 1000, 6), stage.breaker.min_calls)


def settings_for(stage: Stage, times: Schedule, replay: Replay) -> Settings | None:
    """Return the settings nearest to the plan's that keep the breaker closed, or None if there are none."""
    assert stage.breaker is not None
    calls, time, own = replay.calls[stage.name], times.stages[stage.name], stated_settings(stage, times)
    order = [n for n in numpy.argsort([call.start_ms for call in calls]) if not was_lost(calls[n])]
    waits_ms, allowed_ms = _waits_ms(stage, replay)[order], time.allowance_ms(times.budget_ms)
    # Generation is slow if its first token takes half of the mark.
    marks_ms = numpy.minimum(_MARGIN * waits_ms, _NEVER_SLOW * allowed_ms) * (2 if replay.generates(stage) else 1)
    is_late = _MARGIN * waits_ms > allowed_ms
    is_stopped = numpy.array([(calls[n].first_token_ms or 0) > (stage.first_token_ms or numpy.inf) for n in order])

    def stays_closed(settings: Settings, window_s: float, open_s: float) -> bool:
        """Return whether the breaker stays closed, with a margin. A burst of a few slow calls can open it."""
        breaker, is_slow = Breaker(window_s, settings.min_calls, open_s, Random(1)), marks_ms > settings.slow_ms
        if settings.slow_ms == own.slow_ms:  # by default, a stage that borrows is held to less when it times out
            is_slow = is_slow | (is_late & (marks_ms > 1000 * slow_thresholds(stage, times).late_s))
        for n, slow, late, stopped in zip(order, is_slow, is_late, is_stopped, strict=True):
            timeout, answer = (
                (HealthSignal.LATE, HealthSignal.SLOW) if slow else (HealthSignal.LATE_OR_LONG, HealthSignal.GOOD)
            )
            signal = HealthSignal.SLOW if stopped else timeout if late else answer
            breaker.report(breaker.let_through(), signal, calls[n].start_ms / 1000)
        return not breaker.trips and is_slow.mean() <= 0.01

    higher_ms = [max(rounded(float(numpy.quantile(marks_ms, share))), own.slow_ms) for share in _SHARES]
    counts = own.min_calls, *(count for count in _MIN_CALLS if own.min_calls < count < len(order) / 2)
    tried = dict.fromkeys(Settings(slow_ms, count) for count in counts for slow_ms in (own.slow_ms, *higher_ms))
    return next((each for each in tried if stays_closed(each, stage.breaker.window_s, stage.breaker.open_s)), None)


def _waits_ms(stage: Stage, replay: Replay) -> Times:
    """Return each call's wait for its answer or first token. A first token that was not logged is estimated."""
    if not replay.generates(stage):
        return replay.needs[stage.name].ms
    calls, (pace_ms, _) = replay.calls[stage.name], replay.pace_ms(stage) or (0, 0)
    waits_ms = [call.first_token_ms or call.elapsed_ms - ((call.tokens or 1) - 1) * pace_ms for call in calls]
    return numpy.array(waits_ms, float)
