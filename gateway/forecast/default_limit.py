"""The token limit that a server applies by itself. No request shows it, and a higher cap would replace it."""

import math

_KNOWN_FOR_S = 600.0  # chosen: a server's configuration seldom changes, and each probe is one uncapped call


class DefaultLimit:
    """Learned only from answers to requests that state no limit."""

    def __init__(self) -> None:
        self._limit: int | None = None
        self._suspected: int | None = None
        self._known_until = -math.inf
        self._should_probe = False

    def forbids(self, now: float, cap: int, *, can_cut: bool) -> bool:
        """Whether to send no cap: the server's default is lower, or a probe is due and the answer can be cut."""
        if now >= self._known_until:
            return can_cut and self._should_probe
        return self._limit is not None and self._limit <= cap

    def saw_cap_used(self) -> None:
        self._should_probe = True

    def saw_stop_at_limit(self, now: float, tokens: int) -> None:
        # The end of the context looks the same, but hardly comes twice at the same count.
        if tokens == self._suspected:
            self._limit, self._known_until = tokens, now + _KNOWN_FOR_S
        elif self._limit is None:
            self._known_until, self._should_probe = -math.inf, True
        self._suspected = tokens

    def saw_no_limit(self, now: float, tokens: int, *, had_more: bool) -> None:
        """An answer that ended by itself, or that `had_more` when time ran out."""
        if self._limit is not None and tokens > self._limit:
            self.forget()
        if had_more and self._limit is None:
            self._known_until, self._should_probe = now + _KNOWN_FOR_S, False

    def forget(self) -> None:
        self._limit = self._suspected = None
