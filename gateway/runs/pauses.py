"""With `until: first_token`, a run's clock stands still from a stream's first token to its end.

It still runs for each stage's first call, such as speech for the first sentence: the user is waiting for that.
"""

import math
from collections.abc import Iterable
from typing import Any

from gateway.core import Trace

Span = tuple[float, float]  # the end is infinite while it lasts

_MAX_SPANS = 256  # a memory bound


def covered(spans: Iterable[Span], since: float, until: float) -> float:
    """How much of that time lies in any of the spans."""
    total = 0.0
    for start, end in sorted(spans):
        total += max(min(end, until) - max(start, since), 0)
        since = max(since, end)
    return total


def pause_of(trace: Trace) -> Span | None:
    if not trace.context.stops_run_clock or (began_at := trace.first_shown_at) is None:
        return None
    return began_at, math.inf if trace.ended_at is None else trace.ended_at


def _wait_of(trace: Trace) -> Span:
    pause = pause_of(trace)
    return trace.context.started_at, pause[0] if pause else trace.ended_at or math.inf


class Pauses:
    """The pauses of one run."""

    def __init__(
        self, elsewhere: Iterable[Span] = (), past: Iterable[Span] = (), first_waits: Iterable[tuple[str, Span]] = ()
    ) -> None:
        self.elsewhere = list(elsewhere)  # as the store last told
        self._under_way: list[Trace] = []
        self._past = list(past)
        self._first_calls: dict[str, Trace | Span] = dict(first_waits)  # by stage

    def saved(self) -> tuple[Any, ...]:
        """The arguments that would make it again. Every call must have ended, even if `follow` has not heard of it."""
        past = [*self._past, *filter(None, map(pause_of, self._under_way))]
        return self.elsewhere, past, list(zip(self._first_calls, self._waits, strict=True))

    def follow(self, trace: Trace) -> None:
        def ended(trace: Trace) -> None:
            self._under_way.remove(trace)
            if self._first_calls[trace.context.stage] is trace:  # a remembered run keeps no trace
                self._first_calls[trace.context.stage] = _wait_of(trace)
            self._past += filter(None, [pause_of(trace)])
            if len(self._past) > _MAX_SPANS:  # of the oldest, only the total still matters
                *oldest, newest = sorted(self._past)
                end = max(end for _, end in oldest)
                self._past = [(end - covered(oldest, -math.inf, end), end), newest]

        self._under_way.append(trace)
        self._first_calls.setdefault(trace.context.stage, trace)
        trace.on_finish(ended)

    def between(self, since: float, until: float) -> float:
        waits = self._waits
        return covered([*self._spans, *waits], since, until) - covered(waits, since, until)

    @property
    def last_end(self) -> float:
        return max((end for _, end in self._spans), default=-math.inf)

    @property
    def _waits(self) -> list[Span]:
        return [_wait_of(each) if isinstance(each, Trace) else each for each in self._first_calls.values()]

    @property
    def _spans(self) -> list[Span]:
        return [*self._past, *self.elsewhere, *filter(None, map(pause_of, self._under_way))]
