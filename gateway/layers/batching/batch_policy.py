"""When a batch is worth waiting for, and how large it may be, for one kind of request."""

import math

from gateway.core.bodies.body import MAX_PARSED_BYTES

_MEMORY_S = 10.0  # chosen: a wrongly learned size soon ends, and finding a true one again costs one split
_REFUSALS_TO_LEARN = 3  # chosen: passing errors seldom come three in a row
_FAILURES_TO_STOP_SPLITTING = 8  # chosen: isolating one bad input among 128 takes log2(128) + 1 failures
_OVERLAP_WEIGHT, _MIN_OVERLAP = 0.2, 0.5  # chosen: wait while most of the last five or so calls had another to join


class BatchPolicy:
    def __init__(self, window_s: float, max_size: int) -> None:
        self.in_flight = 0
        self._window_s, self._max_size = window_s, max_size
        self._last_arrival = -math.inf
        self._overlap = 0.0  # how often a call has come within the window of another
        self._reply_bytes_each = 1.0
        self._accepted_size, self._refused_at = max_size, -math.inf
        self._largest_size, self._largest_at = 0, -math.inf
        self._refusals = self._failures = 0  # in a row
        self._smallest_refused = math.inf

    def saw_arrival(self, now: float, *, is_filling: bool) -> None:
        # A caller that waits for each answer before it asks again gains nothing from a window.
        overlaps = now - self._last_arrival <= self._window_s and (is_filling or self.in_flight > 0)
        self._overlap += _OVERLAP_WEIGHT * (overlaps - self._overlap)
        self._last_arrival = now

    @property
    def wait_s(self) -> float:
        return self._window_s if self._overlap > _MIN_OVERLAP else 0.0

    def most_inputs(self, now: float) -> int:
        """The largest batch that the server accepts, and whose answer can be parsed without blocking the loop."""
        most = self._accepted_size if now - self._refused_at < _MEMORY_S else self._max_size
        return max(min(most, int(MAX_PARSED_BYTES / self._reply_bytes_each)), 1)

    @property
    def is_server_working(self) -> bool:
        """False if the server fails every request, when splitting a batch would only add to its load."""
        return self._failures < _FAILURES_TO_STOP_SPLITTING

    def saw_failure(self) -> None:
        self._failures += 1

    def saw_answer(self, now: float, size: int, reply_bytes: int) -> None:
        self._failures = 0
        if size >= self._largest_size or now - self._largest_at > _MEMORY_S:
            self._largest_size, self._largest_at = size, now
        if size >= self._smallest_refused:
            self._refusals, self._smallest_refused = 0, math.inf
        self._reply_bytes_each = max(reply_bytes / size, 1)

    def saw_too_large(self, now: float, size: int, accepted_size: int) -> None:
        """The server took both halves of a batch that it had refused whole. That may also be a passing error."""
        if size <= self._largest_size:
            return
        self._refusals, self._smallest_refused = self._refusals + 1, min(size, self._smallest_refused)
        if self._refusals >= _REFUSALS_TO_LEARN:
            self._accepted_size, self._refused_at = accepted_size, now
