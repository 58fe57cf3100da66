"""How one model's streams on one replica depart from the API, as far as its answers have shown."""

import math

from cachetools import LRUCache

CLOSING_WAIT_S = 2.0  # of silence after a finish reason: more text, another tool call or an objection may follow
_USAGE_WAIT_S = 0.25  # from a server that never closes its streams
# One odd stream may have been an accident, and doing without streams costs every caller the cut.
_FIRST_MEMORY_S, _MEMORY_S = 30.0, 600.0
_SIGHTINGS = 2  # one answer may only have been quoting the marker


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
        self.asking_again = _Suspension()  # after a 500, in case an edit caused it
        self.finishes_early = False  # it has written more after a finish reason
        self.gives_reasons = False  # so a stream of its that just ends, with no finish reason, has broken off
        self._closes_until = self._stays_open_until = -math.inf
        self._waited_in_vain_s = 0.0
        self._thought_sightings: LRUCache[str, int] = LRUCache(16)

    def closing_wait_s(self, now: float) -> float:
        return _USAGE_WAIT_S if now < self._stays_open_until and not self.finishes_early else CLOSING_WAIT_S

    def saw_close(self, now: float) -> None:
        self._closes_until, self._stays_open_until, self._waited_in_vain_s = now + _MEMORY_S, -math.inf, 0.0

    def saw_no_close(self, now: float, waited_s: float) -> None:
        """The waits add up, since a short allowance never has room for a whole one."""
        if now >= max(self._closes_until, self._stays_open_until):
            self._waited_in_vain_s += waited_s
            if self._waited_in_vain_s >= 0.99 * CLOSING_WAIT_S:
                self._stays_open_until, self._waited_in_vain_s = now + _MEMORY_S, 0.0

    def starts_in_thought(self, switches: str) -> bool:
        """Whether the prompt's template opens a thought, for requests with these settings for thinking."""
        return self._thought_sightings.get(switches, 0) >= _SIGHTINGS

    def saw_start(self, switches: str, *, in_thought: bool) -> None:
        if in_thought:
            self._thought_sightings[switches] = self._thought_sightings.get(switches, 0) + 1
        else:
            self._thought_sightings.pop(switches, None)
