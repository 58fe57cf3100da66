"""Sends each attempt to the replica likely to answer soonest, and learns from how it goes."""

from functools import partial

from gateway.core.call import Call, Replica, Service
from gateway.core.clock import now
from gateway.core.failures import UpstreamFailed
from gateway.core.reply import Reply
from gateway.core.trace import Output, nothing
from gateway.forecast.forecast import Timing, Wait
from gateway.layers.health_reporting import clock_start, judged
from gateway.layers.routing.peak_ewma import Choice, Speed
from gateway.layers.routing.stored_state import ask_until_found
from gateway.protocols.http.protocol import Dialect
from gateway.upstreams.health_signal import ERRORS, TIMEOUTS, Standard, Verdict
from gateway.upstreams.membership import Pool

_PENALISED = (*ERRORS, *TIMEOUTS)
_ANSWERED = (Verdict.GOOD, Verdict.SLOW)


def balance(
    inner: Service, dialect: Dialect, pool: Pool, choice: Choice, timing: Timing, standard: Standard
) -> Service:
    def untried(call: Call, replicas: list[Replica]) -> list[Replica]:
        tried = {(attempt.upstream, attempt.replica) for attempt in call.trace.attempts}
        return [replica for replica in replicas if (replica.upstream, replica.url) not in tried]

    def choose(call: Call, replicas: list[Replica]) -> Replica:
        if len(pool.replicas) == 1:
            return replicas[0]
        if call.sequence is not None:
            if pool.has_lost_home(call.sequence):
                call.trace.decide("sequence_moved", "its replica is down, and its state is not on the next")
            return pool.home_of(call.sequence)
        request = dialect.generation(call)
        prompt = b"" if request is None else request.prompt_start()
        candidates = pool.ramped(replicas, now())
        replica, is_warm = choice.among(candidates, now(), generates=request is not None, prompt=prompt)
        if is_warm:
            call.trace.decide("warm_prefix", f"{replica.url} has seen the start of this prompt")
        return replica

    async def attempt(call: Call, replica: Replica) -> Reply:
        meter = _Meter(call, choice.speed_of(replica), timing)

        def report(verdict: Verdict) -> None:
            meter.end(verdict, standard)
            if pool.report(replica, verdict, now()):
                call.trace.decide("eject", f"{replica.url} keeps failing")

        try:
            reply = await judged(inner, call._replace(replica=replica, output=meter.output), standard, report)
        except UpstreamFailed as failure:
            pool.standings[replica].was_unreachable |= not failure.sent
            raise
        if reply.status < 400:
            meter.answered()
            replica.answered_at = now()
        return reply

    async def balanced(call: Call) -> Reply:
        if call.stored_id is not None:
            tries = ((partial(attempt, replica=each), call) for each in pool.likely_to_have(call.stored_id))
            return await ask_until_found(tries, first_has_it=call.stored_id in pool.stored_on)
        usable = pool.usable()
        replicas = (call.trace.attempts and untried(call, usable)) or usable
        while True:
            replica = choose(call, replicas)
            try:
                return await attempt(call, replica)
            except UpstreamFailed as failure:
                # A request that never left is safe to send elsewhere, whatever the plan says about retries.
                replicas = [other for other in untried(call, pool.replicas) if other is not replica]
                if failure.sent or call.sequence is not None or not replicas:
                    raise
                replicas = [other for other in replicas if other in usable] or replicas
                call.trace.decide("failover", f"{replica.url} could not be reached")

    return balanced


def share(inner: Service, pool: Pool, *, only_usable: bool) -> Service:
    """For side calls and observe mode: the replica with the fewest calls, and nothing learned."""

    async def shared(call: Call) -> Reply:
        replicas = pool.usable() if only_usable else pool.replicas
        if call.stored_id is not None:
            tries = ((inner, call._replace(replica=each)) for each in pool.likely_to_have(call.stored_id))
            return await ask_until_found(tries, first_has_it=call.stored_id in pool.stored_on)
        if call.sequence is not None:
            return await inner(call._replace(replica=pool.home_of(call.sequence)))
        replica = min(replicas, key=lambda each: (each.in_flight, pool.standings[each].last_used_at))
        return await inner(call._replace(replica=replica))

    return shared


class _Meter:
    """Takes one attempt's samples as soon as each is known, not at the end of a long answer."""

    def __init__(self, call: Call, speed: Speed, timing: Timing) -> None:
        self._call, self._speed, self._timing = call, speed, timing
        self._wait = timing.wait_of(call)
        self._sent_at = now()
        self._is_sampled = False
        self.output = Output(on_begin=self._began, on_pace=self._paced)

    def _waited_s(self) -> float:
        return now() - clock_start(self._call, self._sent_at)

    def _began(self, is_answer: bool) -> None:
        self.answered()
        self._call.leg.on_begin(is_answer)

    def _paced(self, s_per_token: float) -> None:
        self._speed.per_token.add(now(), s_per_token)
        self._timing.per_token.saw(now(), s_per_token)

    def answered(self) -> None:
        if self._is_sampled:
            return
        self._is_sampled, waited_s = True, self._waited_s()
        if self._wait is Wait.PLAIN or self.output.has_tokens:
            self._speed.wait.add(now(), waited_s)
        elif self.output.tokens:  # all of a text mostly measures its length
            self._speed.per_token.add(now(), waited_s / self.output.tokens)
        if self._wait in (Wait.PLAIN, Wait.WHOLE_TEXT) or self.output.has_tokens:
            self._timing.of(self._wait).saw(now(), waited_s)
        else:
            self._timing.of(self._wait).saw_at_most(now(), waited_s)

    def end(self, verdict: Verdict, standard: Standard) -> None:
        self.output.on_begin = self.output.on_pace = nothing  # they point back here
        if verdict in _ANSWERED and self.output.has_tokens:
            self._timing.whole_answer.saw(now(), self._waited_s())
        if verdict in _PENALISED:  # or a replica that fails fast would attract every call
            self._speed.wait.at_least(now(), 2 * standard.budget_s)
        elif verdict is not Verdict.GOOD and not self._is_sampled and self._wait in (Wait.PLAIN, Wait.FIRST_TOKEN):
            self._speed.wait.at_least(now(), self._waited_s())
