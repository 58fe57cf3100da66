"""`breaker.slow_ms` for each stage whose breaker would otherwise open on the logged traffic."""

from collections.abc import Iterator
from random import Random

import numpy

from gateway.analysis.tuning.needs import Times, was_lost
from gateway.analysis.tuning.replay import Replay
from gateway.analysis.tuning.split import rounded
from gateway.plan import mechanisms
from gateway.plan.schema import Pipeline, Stage
from gateway.policy.breaker import Breaker
from gateway.policy.verdict import Verdict

_MARGIN = 1.2  # for the same traffic on another day
_SHARES = (0.995, 0.999, 1)


def slow_marks(tuned: Pipeline, replay: Replay) -> Iterator[tuple[str, float]]:
    for stage in tuned.stages:
        if stage.breaker is None or stage.name not in replay.measured:
            continue
        calls = replay.calls[stage.name]
        counted = [n for n in numpy.argsort([call.start_ms for call in calls]) if not was_lost(calls[n])]
        times_s = [calls[n].start_ms / 1000 for n in counted]
        needed_ms, stated_ms = (
            _MARGIN * _least_marks_ms(stage, replay)[counted],
            stage.breaker.slow_ms or stage.budget_ms,
        )
        marks_ms = [stated_ms or 0, *(rounded(float(numpy.quantile(needed_ms, share))) for share in _SHARES)]
        mark_ms = next(ms for ms in marks_ms if not _opens(stage.breaker, times_s, (needed_ms > ms).tolist()))
        if mark_ms > marks_ms[0]:
            yield stage.name, mark_ms


def _least_marks_ms(stage: Stage, replay: Replay) -> Times:
    """For each call, the mark under which it would not count as slow."""
    if not replay.generates(stage):
        return replay.needs[stage.name].ms
    # Generation is slow if its first token takes half of the mark. Where that was not seen, its pace gives a guess.
    calls, (pace_ms, _) = replay.calls[stage.name], replay.pace_ms(stage) or (0, 0)
    waits_ms = [call.first_token_ms or call.elapsed_ms - ((call.tokens or 1) - 1) * pace_ms for call in calls]
    return numpy.array([2 * wait_ms for wait_ms in waits_ms], float)


def _opens(settings: mechanisms.Breaker, times_s: list[float], are_slow: list[bool]) -> bool:
    """Or is on the verge of it. A few slow calls are enough if they come together."""
    breaker = Breaker(settings.window_s, settings.min_calls, settings.open_s, Random(1))
    for at, is_slow in zip(times_s, are_slow, strict=True):
        breaker.report(breaker.let_through(), Verdict.SLOW if is_slow else Verdict.GOOD, at)
    return bool(breaker.trips) or sum(are_slow) > 0.01 * len(are_slow)
