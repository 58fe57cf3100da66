"""Sends each attempt to the replica likely to answer soonest, and learns from how it goes."""

from functools import partial

from gateway.core.call import Call, Replica, Service
from gateway.core.clock import now
from gateway.core.failures import UpstreamFailed
from gateway.core.reply import Reply
from gateway.core.trace import Output, nothing
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.health_reporting import clock_start, judged
from gateway.layers.routing.peak_ewma import PeakEwma, Speed
from gateway.layers.routing.stored_state import ask_until_found
from gateway.plan.compile import SlowThresholds
from gateway.protocols.http.protocol import HttpProtocol
from gateway.upstreams.health_signal import ERRORS, TIMEOUTS, HealthSignal
from gateway.upstreams.membership import Membership

_PENALISED = (*ERRORS, *TIMEOUTS)
_ANSWERED = (HealthSignal.GOOD, HealthSignal.SLOW)


def balance(
    inner: Service,
    protocol: HttpProtocol,
    members: Membership,
    peak_ewma: PeakEwma,
    forecast: Forecast,
    thresholds: SlowThresholds,
) -> Service:
    def untried(call: Call, replicas: list[Replica]) -> list[Replica]:
        tried = {(attempt.upstream, attempt.replica) for attempt in call.trace.attempts}
        return [replica for replica in replicas if (replica.upstream, replica.url) not in tried]

    def choose(call: Call, replicas: list[Replica]) -> Replica:
        if len(members.replicas) == 1:
            return replicas[0]
        if call.sequence is not None:
            if members.has_lost_home(call.sequence):
                call.trace.decide("sequence_moved", "its replica is down, and its state is not on the next")
            return members.home_of(call.sequence)
        request = protocol.generation(call)
        prompt = b"" if request is None else request.prompt_start()
        candidates = members.ramped(replicas, now())
        replica, is_warm = peak_ewma.among(candidates, now(), generates=request is not None, prompt=prompt)
        if is_warm:
            call.trace.decide("warm_prefix", f"{replica.url} has seen the start of this prompt")
        return replica

    async def attempt(call: Call, replica: Replica) -> Reply:
        meter = _Meter(call, peak_ewma.speed_of(replica), forecast)

        def report(signal: HealthSignal) -> None:
            meter.end(signal, thresholds)
            if members.report(replica, signal, now()):
                call.trace.decide("eject", f"{replica.url} keeps failing")

        try:
            reply = await judged(inner, call._replace(replica=replica, output=meter.output), thresholds, report)
        except UpstreamFailed as failure:
            members.states[replica].was_unreachable |= not failure.sent
            raise
        if reply.status < 400:
            meter.answered()
            replica.answered_at = now()
        return reply

    async def balanced(call: Call) -> Reply:
        if call.stored_id is not None:
            tries = ((partial(attempt, replica=each), call) for each in members.likely_to_have(call.stored_id))
            return await ask_until_found(tries, first_has_it=call.stored_id in members.stored_on)
        usable = members.usable()
        replicas = (call.trace.attempts and untried(call, usable)) or usable
        while True:
            replica = choose(call, replicas)
            try:
                return await attempt(call, replica)
            except UpstreamFailed as failure:
                # A request that never left is safe to send elsewhere, whatever the plan says about retries.
                replicas = [other for other in untried(call, members.replicas) if other is not replica]
                if failure.sent or call.sequence is not None or not replicas:
                    raise
                replicas = [other for other in replicas if other in usable] or replicas
                call.trace.decide("failover", f"{replica.url} could not be reached")

    return balanced


def share(inner: Service, members: Membership, *, only_usable: bool) -> Service:
    """For side calls and observe mode: the replica with the fewest calls, and nothing learned."""

    async def shared(call: Call) -> Reply:
        replicas = members.usable() if only_usable else members.replicas
        if call.stored_id is not None:
            tries = ((inner, call._replace(replica=each)) for each in members.likely_to_have(call.stored_id))
            return await ask_until_found(tries, first_has_it=call.stored_id in members.stored_on)
        if call.sequence is not None:
            return await inner(call._replace(replica=members.home_of(call.sequence)))
        replica = min(replicas, key=lambda each: (each.in_flight, members.states[each].last_used_at))
        return await inner(call._replace(replica=replica))

    return shared


class _Meter:
    """Takes one attempt's samples as soon as each is known, not at the end of a long answer."""

    def __init__(self, call: Call, speed: Speed, forecast: Forecast) -> None:
        self._call, self._speed, self._forecast = call, speed, forecast
        self._wait = forecast.wait_kind(call)
        self._sent_at = now()
        self._is_sampled = False
        self.output = Output(on_begin=self._began, on_pace=self._paced)

    def _waited_s(self) -> float:
        return now() - clock_start(self._call, self._sent_at)

    def _began(self, is_answer: bool) -> None:
        self.answered()
        self._call.branch.on_begin(is_answer)

    def _paced(self, s_per_token: float) -> None:
        self._speed.per_token.add(now(), s_per_token)
        self._forecast.per_token.saw(now(), s_per_token)

    def answered(self) -> None:
        if self._is_sampled:
            return
        self._is_sampled, waited_s = True, self._waited_s()
        if self._wait is WaitKind.PLAIN or self.output.has_tokens:
            self._speed.wait.add(now(), waited_s)
        elif self.output.tokens:  # all of a text mostly measures its length
            self._speed.per_token.add(now(), waited_s / self.output.tokens)
        if self._wait in (WaitKind.PLAIN, WaitKind.WHOLE_TEXT) or self.output.has_tokens:
            self._forecast.of(self._wait).saw(now(), waited_s)
        else:
            self._forecast.of(self._wait).saw_at_most(now(), waited_s)

    def end(self, signal: HealthSignal, thresholds: SlowThresholds) -> None:
        self.output.on_begin = self.output.on_pace = nothing  # they point back here
        if signal in _ANSWERED and self.output.has_tokens:
            self._forecast.whole_answer.saw(now(), self._waited_s())
        if signal in _PENALISED:  # or a replica that fails fast would attract every call
            self._speed.wait.at_least(now(), 2 * thresholds.budget_s)
        elif (
            signal is not HealthSignal.GOOD
            and not self._is_sampled
            and self._wait in (WaitKind.PLAIN, WaitKind.FIRST_TOKEN)
        ):
            self._speed.wait.at_least(now(), self._waited_s())
