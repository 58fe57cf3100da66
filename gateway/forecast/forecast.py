"""What one stage has measured of one upstream, kept apart by what the wait for an answer means."""

from enum import Enum, auto

from gateway.core.call import Call
from gateway.core.clock import now
from gateway.forecast.latency import Need
from gateway.layers.generation import Fitting
from gateway.protocols.http.protocol import Dialect


class Wait(Enum):
    PLAIN = auto()  # for an answer, or for its first byte
    FIRST_TOKEN = auto()
    SIZED_TO_FIT = auto()  # for all of a generated answer, which the cap makes as long as the time allows
    WHOLE_TEXT = auto()  # for all of a generated answer of whatever length


class Timing:
    def __init__(self, dialect: Dialect, fitting: Fitting) -> None:
        self._dialect, self._fitting = dialect, fitting
        self._needs = {wait: Need(fitting.guess.first_token_s if wait is Wait.FIRST_TOKEN else None) for wait in Wait}
        self.whole_answer = Need()  # from sending to the last token
        self.per_token = Need(fitting.guess.s_per_token)

    def wait_of(self, call: Call) -> Wait:
        request = self._dialect.generation(call)
        if request is None:
            return Wait.PLAIN
        if request.streams_each_token or self._fitting.assembles(request, saves_cpu=call.saves_cpu):
            return Wait.FIRST_TOKEN
        return Wait.SIZED_TO_FIT if self._fitting.may_cap and request.can_cap else Wait.WHOLE_TEXT

    def of(self, wait: Wait) -> Need:
        # A capped answer can be as short as its first token, however long the others were.
        return self._needs[Wait.FIRST_TOKEN if wait is Wait.SIZED_TO_FIT else wait]

    def need_s(self, call: Call) -> float | None:
        """The least time in which a useful answer is likely; None while that is not known."""
        return self._need_s(self.wait_of(call))

    def _need_s(self, wait: Wait) -> float | None:
        typical_s = self.of(wait).typical_s(now())
        if typical_s is None or wait in (Wait.PLAIN, Wait.WHOLE_TEXT) or not self._fitting.may_cap:
            return typical_s
        return typical_s + (self._fitting.fewest_tokens - 1) * (self.per_token.typical_s(now()) or 0)

    def shortfall(self, call: Call) -> str | None:
        """Why the call is not worth sending, if it is not."""
        wait = self.wait_of(call)
        need_s, left_s = self._need_s(wait), call.deadline_at - now()
        fits = need_s is None or need_s <= left_s
        if wait is not Wait.PLAIN:
            self.per_token.refuses(now(), fits=fits)  # so that a faster pace ends the diversion too
        if not self.of(wait).refuses(now(), fits=fits) or need_s is None:
            return None
        return f"The upstream needs about {need_s * 1000:.0f} ms and {max(left_s, 0) * 1000:.0f} ms were left."
