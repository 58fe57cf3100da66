"""With `until: first_token`, a run's clock stands still from a stream's first token to its end."""

import math
from collections.abc import Iterable

from gateway.core.trace import Trace

Span = tuple[float, float]  # the end is infinite while it lasts

_MOST_SPANS = 256


def covered(spans: Iterable[Span], since: float, until: float) -> float:
    """How much of that time lies in any of the spans."""
    total = 0.0
    for start, end in sorted(spans):
        total += max(min(end, until) - max(start, since), 0)
        since = max(since, end)
    return total


def pause_of(trace: Trace) -> Span | None:
    if not trace.until_first_token or trace.first_token_at is None:
        return None
    return trace.first_token_at, math.inf if trace.ended_at is None else trace.ended_at


class Pauses:
    """Those of one run."""

    def __init__(self) -> None:
        self.elsewhere: list[Span] = []  # as the store last told
        self._streaming: list[Trace] = []
        self._past: list[Span] = []

    def follow(self, trace: Trace) -> None:
        def ended() -> None:
            self._streaming.remove(trace)
            self._past += filter(None, [pause_of(trace)])
            if len(self._past) > _MOST_SPANS:  # of the oldest, only the total still matters
                *oldest, newest = sorted(self._past)
                end = max(end for _, end in oldest)
                self._past = [(end - covered(oldest, -math.inf, end), end), newest]

        self._streaming.append(trace)
        ended() if trace.ended_at is not None else trace.on_finish.append(ended)

    def between(self, since: float, until: float) -> float:
        return covered(self._spans, since, until)

    @property
    def last_end(self) -> float:
        return max((end for _, end in self._spans), default=-math.inf)

    @property
    def _spans(self) -> list[Span]:
        return [*self._past, *self.elsewhere, *filter(None, map(pause_of, self._streaming))]
