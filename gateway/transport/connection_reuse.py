"""Whether a call that must not be sent twice may take over the connection that another call has just left.

Some servers close a connection soon after an answer without saying so, and a request sent just then is lost. So one
connection to each server is first watched, unused.
"""

import math
from dataclasses import dataclass

WINDOW_S = 0.05  # chosen: far less than servers let a connection idle, such as vLLM's 5 s
WATCH_S = 0.9 * WINDOW_S  # chosen: the trial ends just before the pool would close the connection
_TRY_AGAIN_S = 10.0  # chosen: a failed trial costs one connection, so it can be repeated often


@dataclass(slots=True)
class ConnectionReuse:
    is_trusted: bool = False
    _next_trial_at: float = -math.inf

    def starts_trial(self, now: float) -> bool:
        if self.is_trusted or now < self._next_trial_at:
            return False
        self._next_trial_at = now + _TRY_AGAIN_S
        return True

    def saw_trial(self, *, stayed_open: bool) -> None:
        self.is_trusted = stayed_open and self._next_trial_at < math.inf

    def saw_lost_request(self) -> None:
        self.is_trusted, self._next_trial_at = False, math.inf
