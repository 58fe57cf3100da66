"""Follows a call to its end, whichever way that comes, and reports exactly one health signal for it."""

from abc import ABC, abstractmethod

from gateway.core import Branch, Call, Outcome, Reply, Service, now
from gateway.core.failures import Failure
from gateway.forecast.loop_lag import LoopLag
from gateway.plan.compile import StageBudget
from gateway.upstreams.health_signal import TIMEOUTS, HealthSignal, signal_of_answer, signal_of_failure

_BY_THE_CLOCK = (HealthSignal.SLOW, *TIMEOUTS)
# Chosen: the gateway's own lag excuses an upstream once it is above a timer's noise and a tenth of the budget.
_MIN_LAG_S, _LAG_SHARE = 0.005, 0.1


class MonitoredCall(Branch, ABC):
    """The base of the layers that learn from a call: the balancer, the concurrency limit and the breaker."""

    def __init__(self, call: Call, budget: StageBudget, loop_lag: LoopLag) -> None:
        super().__init__(call.branch)
        self.call, self.thresholds, self.entered_at = call, budget.thresholds, now()
        self._loop_lag, self._is_reported = loop_lag, False

    @abstractmethod
    def learn(self, signal: HealthSignal) -> None: ...

    @property
    def sent_at(self) -> float:
        """When the upstream's time began. While the caller is still uploading, the wait is not the upstream's."""
        return max(self.entered_at, self.call.request.upload.last_grew_at)

    async def run(self, inner: Service) -> Reply:
        deadline_at = self.call.context.deadline_at
        try:
            reply = await inner(self.call.with_branch(self))
        except Failure as failure:
            self.report(signal_of_failure(self.thresholds, failure, deadline_at - self.sent_at))
            raise
        except BaseException:
            is_slow = self.was_overtaken and self.thresholds.shows_slowness(deadline_at - self.sent_at)
            self.report(HealthSignal.SLOW if is_slow else HealthSignal.IGNORED)
            raise
        waited_s = ((reply.output and reply.output.first_token_at) or now()) - self.sent_at

        def ended(outcome: Outcome) -> None:
            self.report(signal_of_answer(self.thresholds, reply, outcome, waited_s))

        # A session counts by its opening, or one replica that dies would outweigh all the sessions that go on.
        ended(reply.outcome) if reply.stream is None or reply.is_session else reply.on_close(ended)
        return reply

    def report(self, signal: HealthSignal) -> None:
        if self._is_reported:
            return
        self._is_reported = True
        lag_s = self._loop_lag.lag_s(now()) if signal in _BY_THE_CLOCK else 0
        if lag_s >= max(_MIN_LAG_S, _LAG_SHARE * self.thresholds.budget_s):  # the answer may have lain unread
            reason = f"the gateway was up to {lag_s * 1000:.0f} ms behind, so no upstream is blamed"
            self.call.trace.decide("own_lag", reason, once=True)
            signal = HealthSignal.IGNORED
        self.learn(signal)
