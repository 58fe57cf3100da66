"""Turns the arrivals of one streamed answer into samples of its replica's pace."""

import math
from collections.abc import Callable

from gateway.forecast.pace import Pace
from gateway.forecast.samples import Workload

_MIN_ARRIVALS = 4  # chosen: fewer gaps mostly measure timer jitter
_EARLY_SAMPLE_ARRIVALS = 12  # chosen: enough for a pace, which other calls can use before this answer ends
_SPAN_ARRIVALS = 8  # chosen: enough to even out timer jitter, and few enough for the load to stay about the same


class PaceMeter:
    def __init__(
        self, pace: Pace, work: Workload, sent_at: float, choices: int, on_pace: Callable[[float], None]
    ) -> None:
        self._on_pace = on_pace
        self._pace = pace
        self._work = work
        self._sent_at = sent_at
        self._choices = choices
        self._arrivals = 0
        self._first_at = self._last_at = sent_at
        self._first_pieces = self._pieces = 0
        self._span_at, self._span_pieces, self._span_load = sent_at, 0, 0  # its start, and the sum of its loads

    def saw(self, now: float, pieces: int, load: int) -> None:
        """`pieces` counts from the answer's start."""
        self._arrivals += 1
        self._last_at, self._pieces = now, pieces
        # Booked under the highest load met, a sample errs on the fast side, as a generous cap should.
        if load > self._work.load:
            self._work = self._work._replace(load=load)
        self._span_load += load
        if self._arrivals % _SPAN_ARRIVALS == 1:
            self._end_span()
        if self._arrivals == 1:
            self._first_at, self._first_pieces = now, pieces
            self._pace.saw_first_token(now, self._work, now - self._sent_at)
        elif self._arrivals == _EARLY_SAMPLE_ARRIVALS:
            self._sample(self.tokens)

    def _end_span(self) -> None:
        tokens = (self._pieces - self._span_pieces) * self._pace.tokens_per_piece / self._choices
        if self._arrivals > 1 and tokens > 0 and (took_s := self._last_at - self._span_at) > 0:
            self._pace.load_curve.saw(self._last_at, self._span_load / _SPAN_ARRIVALS, took_s / tokens)
        self._span_at, self._span_pieces, self._span_load = self._last_at, self._pieces, 0

    @property
    def arrivals_that_can_wait(self) -> float:
        """How many of the next arrivals give no sample, and so may be reported late."""
        if self._arrivals >= _EARLY_SAMPLE_ARRIVALS:
            return math.inf
        return _EARLY_SAMPLE_ARRIVALS - self._arrivals - 1 if self._arrivals else 0

    @property
    def tokens(self) -> int:
        """The estimated token count, for when the server gives none."""
        return round(self._pieces * self._pace.tokens_per_piece)

    def finish(self, counted_tokens: int | None) -> float | None:
        """The time per token, if the answer was long enough to tell."""
        counted_tokens = counted_tokens if self._choices == 1 else None  # servers differ in what they sum
        if counted_tokens:
            self._pace.saw_count(counted_tokens, self._pieces)
        return self._sample(counted_tokens or self.tokens) if self._arrivals >= _MIN_ARRIVALS else None

    def _sample(self, tokens: int) -> float | None:
        later_tokens = tokens * (1 - self._first_pieces / self._pieces) / self._choices
        if later_tokens <= 0 or self._last_at <= self._first_at:
            return None
        s_per_token = (self._last_at - self._first_at) / later_tokens
        self._pace.saw_tokens(self._last_at, self._work, s_per_token)
        self._on_pace(s_per_token)
        return s_per_token
