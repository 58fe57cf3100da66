"""How one model's streams on one replica depart from the API, as far as its answers have shown."""

import math

from cachetools import LRUCache

from gateway.protocols.generation.edits import ThinkingLimit

# Chosen: the wait after a finish reason, for more text; and for the usage, from a server that never closes its streams.
CLOSING_WAIT_S, _USAGE_WAIT_S = 2.0, 0.25
_LONGER_WAIT, _FULL_WAIT = 1.1, 0.99  # chosen: tolerances for timer jitter when waits are compared
_FIRST_MEMORY_S, _MEMORY_S = 30.0, 600.0  # chosen: one odd stream may be an accident, but a second is not
# Chosen: answers that close a thought which they never opened. One alone may only have quoted the marker.
_MIN_SIGHTINGS, _MAX_SIGHTINGS, _SIGHTINGS_MEMORY_S = 2, 4, 3600.0
_USELESS_FOR_S = 3600.0  # chosen: it changes only with the server, and each trial may cost an answer
_MAX_SETTINGS = 16  # memory bound: callers choose the settings for thinking


class _Suspension:
    """An edit that is given up for a while, and then tried again."""

    def __init__(self) -> None:
        self._until = -math.inf
        self._has_failed = False

    def is_over(self, now: float) -> bool:
        return now >= self._until

    def saw_failure(self, now: float) -> None:
        if self.is_over(now):  # calls that were under way together count as one
            self._until, self._has_failed = now + (_MEMORY_S if self._has_failed else _FIRST_MEMORY_S), True

    def saw_success(self) -> None:
        self._has_failed = False


class Quirks:
    def __init__(self) -> None:
        self.assembling = _Suspension()  # streaming on a caller's behalf
        self.capping = _Suspension()  # if its answers are compressed, nothing would show that a cap ended one
        self.asking_again = _Suspension()  # after a 500 or an unexplained error, in case an edit caused it
        self.finishes_early = False  # it has written more after a finish reason
        self.gives_reasons = self.has_ended_without_reason = False
        self._closes_until = self._stays_open_until = -math.inf
        self._waited_in_vain_s = self._longest_vain_wait_s = 0.0
        self._thought_sightings: LRUCache[str, tuple[int, float]] = LRUCache(_MAX_SETTINGS)  # count, and last time
        self._useless_until: dict[ThinkingLimit, float] = {}

    def may_take(self, now: float, limit: ThinkingLimit) -> bool:
        """Whether this way to limit thinking is worth sending."""
        return now >= self._useless_until.get(limit, -math.inf)

    def saw_useless(self, now: float, limit: ThinkingLimit) -> None:
        """Record that the server refused it, or that the model thought on regardless."""
        self._useless_until[limit] = now + _USELESS_FOR_S

    def closing_wait_s(self, now: float, room_s: float) -> float:
        """Return how long to wait for a stream to close. A call with more `room_s` than any before waits in full."""
        has_been_tried = min(room_s, CLOSING_WAIT_S) <= _LONGER_WAIT * self._longest_vain_wait_s
        never_closes = now < self._stays_open_until and has_been_tried and not self.finishes_early
        return _USAGE_WAIT_S if never_closes else CLOSING_WAIT_S

    def is_known_to_close(self, now: float) -> bool:
        return now < self._closes_until

    def saw_close(self, now: float) -> None:
        self._closes_until, self._stays_open_until = now + _MEMORY_S, -math.inf
        self._waited_in_vain_s = self._longest_vain_wait_s = 0.0

    def saw_no_close(self, now: float, waited_s: float) -> None:
        """Record a wait that saw no close. Waits add up, since a short allowance never has room for a full one."""
        if self.is_known_to_close(now):
            return
        self._longest_vain_wait_s = max(self._longest_vain_wait_s, waited_s)
        if now >= self._stays_open_until:
            self._waited_in_vain_s += waited_s
            if self._waited_in_vain_s >= _FULL_WAIT * CLOSING_WAIT_S:
                self._stays_open_until, self._waited_in_vain_s = now + _MEMORY_S, 0.0

    def starts_in_thought(self, now: float, switches: str) -> bool:
        """Whether the prompt's template opens a thought, for requests with these settings for thinking."""
        return self._sightings(now, switches) >= _MIN_SIGHTINGS

    def saw_start(self, now: float, switches: str, *, in_thought: bool) -> None:
        sightings = self._sightings(now, switches)
        if in_thought or sightings:
            self._thought_sightings[switches] = min(sightings + (1 if in_thought else -1), _MAX_SIGHTINGS), now

    def _sightings(self, now: float, switches: str) -> int:
        count, at = self._thought_sightings.get(switches, (0, now))
        return count if now - at < _SIGHTINGS_MEMORY_S else 0
