"""Sends each attempt to the replica likely to answer soonest, and learns from how it goes."""

from functools import partial

from gateway.core import Attempt, Call, Replica, Reply, Service, now
from gateway.core.failures import UpstreamFailed
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.forecast.loop_lag import LoopLag
from gateway.layers.health_reporting import MonitoredCall
from gateway.layers.routing.peak_ewma import PeakEwma, Speed, load_of
from gateway.layers.routing.stored_state import ask_replicas_until_found
from gateway.layers.site import Site
from gateway.plan.compile import StageBudget
from gateway.upstreams.health_signal import ERRORS, TIMEOUTS, HealthSignal
from gateway.upstreams.membership import Membership

_PENALISED = (*ERRORS, *TIMEOUTS)
_ANSWERED = (HealthSignal.GOOD, HealthSignal.SLOW)


def balance(site: Site) -> Service:
    inner, protocol, members, forecasts = site.inner(), site.protocol, site.replica_set.members, site.forecasts
    peak_ewma = site.state("peak_ewma", partial(PeakEwma, members))
    live, loop_lag, replicas_for = site.budget, site.shared.dependencies.loop_lag, site.replicas_for

    def untried(call: Call, replicas: list[Replica]) -> list[Replica]:
        tried = {(attempt.upstream, attempt.replica) for attempt in call.context.attempts}
        return [replica for replica in replicas if (replica.upstream, replica.url) not in tried]

    def choose(call: Call, replicas: list[Replica]) -> Replica:
        if len(members.replicas) == 1:
            return replicas[0]
        if (sequence := call.request.sequence) is not None:
            if members.has_lost_home(sequence):
                call.trace.decide("sequence_moved", "its replica is down, and its state is not on the next")
            return members.home_of(sequence)
        if call.context.is_session:  # it stays for long, so only the load matters
            return _least_loaded(members, members.ramped(replicas, now()))
        generation = protocol.generation(call.request)
        prompt = b"" if generation is None else generation.prompt_start()
        candidates, forecast = members.ramped(replicas, now()), forecasts.of(call.request)
        queues_s = {each: forecast.queue_wait_s(each) for each in candidates}
        replica, is_warm = peak_ewma.among(queues_s, now(), generates=generation is not None, prompt=prompt)
        if is_warm:
            call.trace.decide("warm_prefix", f"{replica.url} has seen the start of this prompt")
        return replica

    async def send(call: Call, *, is_sample: bool = True) -> Reply:
        replica = call.attempt.replica
        sampler = _Sampler(call, live, loop_lag, members, peak_ewma.speed_of(replica), forecasts.of(call.request))
        sampler.is_sampled = not is_sample
        try:
            reply = await sampler.run(inner)
        except UpstreamFailed as failure:
            members.states[replica].was_unreachable |= not failure.sent
            raise
        if not reply.is_error:
            sampler.answered()
            replica.answered_at = now()
        return reply

    async def balanced(call: Call) -> Reply:
        """A call that has an attempt already comes from a layer that is asking the same replica again."""
        request = call.request
        if call.chosen is None and request.stored_id is not None:
            return await ask_replicas_until_found(send, call, members, replicas_for(request))
        usable = members.usable(serving := replicas_for(request))
        attempt = call.chosen or Attempt(choose(call, (call.context.attempts and untried(call, usable)) or usable))
        while True:
            try:
                return await send(call.with_attempt(attempt), is_sample=attempt is not call.chosen)
            except UpstreamFailed as failure:
                # A request that never left is safe to send elsewhere, whatever the plan says about retries.
                others = [other for other in untried(call, serving) if other is not attempt.replica]
                is_pinned = request.sequence is not None or request.stored_id is not None or attempt.has_second_best
                if failure.sent or is_pinned or not others:
                    raise
                call.trace.decide("failover", f"{attempt.replica.url} could not be reached")
            attempt = Attempt(choose(call, [other for other in others if other in usable] or others))

    return balanced


def least_requests(site: Site) -> Service:
    """Chooses the replica with the fewest calls, and learns nothing."""
    inner, members, observed = site.inner(), site.replica_set.members, site.stage.observed
    replicas_for = site.replicas_for

    async def balanced(call: Call) -> Reply:
        if call.chosen is not None:
            return await inner(call)
        if call.request.stored_id is not None:
            return await ask_replicas_until_found(inner, call, members, replicas_for(call.request))
        if call.request.sequence is not None:
            return await inner(call.with_attempt(Attempt(members.home_of(call.request.sequence))))
        replicas = replicas_for(call.request) if observed else members.usable(replicas_for(call.request))
        return await inner(call.with_attempt(Attempt(_least_loaded(members, replicas))))

    return balanced


def _least_loaded(members: Membership, replicas: list[Replica]) -> Replica:
    return min(replicas, key=lambda each: (load_of(each, now()), members.states[each].last_used_at))


class _Sampler(MonitoredCall):
    """Takes one attempt's samples as soon as each is known, not at the end of a long answer."""

    def __init__(
        self, call: Call, budget: StageBudget, loop_lag: LoopLag, members: Membership, speed: Speed, forecast: Forecast
    ) -> None:
        super().__init__(call, budget, loop_lag)
        self._members, self._speed, self._forecast = members, speed, forecast
        self._wait, self._output, self.is_sampled = forecast.wait_kind(call), call.attempt.output, False
        self._server_load = call.attempt.replica.server_load(now())

    def began(self, is_answer: bool) -> None:
        self.answered()
        super().began(is_answer)

    def paced(self, s_per_token: float) -> None:
        self._speed.per_token.add(now(), s_per_token)
        self._forecast.per_token.saw(now(), s_per_token)

    def answered(self) -> None:
        if self.is_sampled:
            return
        self.is_sampled, waited_s, output = True, now() - self.sent_at, self._output
        if self._wait is WaitKind.PLAIN or output.has_tokens:
            self._speed.wait.add(now(), waited_s)
            if (load := self._server_load) is not None and load.queued and load.others:
                self._forecast.saw_queue(load, waited_s)
        elif output.tokens:  # all of a text mostly measures its length
            self._speed.per_token.add(now(), waited_s / output.tokens)
        if self._wait in (WaitKind.PLAIN, WaitKind.OPENING, WaitKind.WHOLE_TEXT) or output.has_tokens:
            self._forecast.of(self._wait).saw(now(), waited_s)
        else:
            self._forecast.of(self._wait).saw_at_most(now(), waited_s)

    def learn(self, signal: HealthSignal) -> None:
        replica, is_latency = self.call.attempt.replica, self._wait in (WaitKind.PLAIN, WaitKind.FIRST_TOKEN)
        if signal in _ANSWERED and self._output.has_tokens:
            self._forecast.whole_answer.saw(now(), now() - self.sent_at)
        if signal in _PENALISED:  # or a replica that fails fast would attract every call
            self._speed.wait.at_least(now(), 2 * self.thresholds.budget_s)
        elif signal is not HealthSignal.GOOD and not self.is_sampled and is_latency:
            self._speed.wait.at_least(now(), now() - self.sent_at)
        if self._members.report(replica, signal, now()):
            self.call.trace.decide("eject", f"{replica.url} keeps failing")
