"""Sends a call straight to a fallback upstream that would finish its answer, when this one probably would not."""

import math
from dataclasses import dataclass, field, replace

from gateway.core import Call, Reply, Service, now
from gateway.core.failures import Diverted, Failure, Fault
from gateway.forecast.completion import MIN_SAMPLES, CompletionForecast, chance
from gateway.forecast.latency import Probes
from gateway.forecast.lengths import Lengths
from gateway.layers.finishing.lengths import completion_forecast_of, timed_text
from gateway.layers.site import Site
from gateway.protocols.generation.request import Generation

# Tuned on the outcomes benchmark. A call stays if it has this chance to finish, and is several times as likely to do
# that as to spoil an answer under way, since it also slows those that come after it.
_LEAST_CHANCE, _HARM_FACTOR = 1 / 3, 3.2
_LEAST_CHANCE_IF_IDLE = 0.15  # chosen: the better model keeps its calls at low load, unless they are nearly hopeless
_WOULD_FINISH = 0.75  # chosen: a weaker model must be clearly likelier to finish
_MAX_UNMEASURED = 2  # chosen: the calls at once that find out the pace of a fallback's replica
_AFTER_FAILURE_S = 10.0  # chosen: for so long, a fallback that has lost a diverted call gets no more


@dataclass(slots=True)
class _Diversions:
    probes: Probes = field(default_factory=Probes)  # of calls that would leave the route
    failed_at: float = -math.inf  # for a call that came to it


class _Route:
    """One upstream of the chain, as the routes before it see it."""

    def __init__(self, site: Site, forecast: CompletionForecast) -> None:
        self.name, self.forecast = site.route.upstream, forecast
        self._model, self._members, self._limiter = site.route.model, site.replica_set.members, site.limiter
        self.state = site.state("diversions", _Diversions)

    def chance(self, call: Call, generation: Generation, usual_elsewhere: Lengths) -> float:
        """The chance that its best replica would finish the answer."""
        is_full = self._limiter is not None and not self._limiter.has_room(call.context.priority)
        replicas = self._members.ready(self._members.serving(model := self._model or generation.model))
        if is_full or now() - self.state.failed_at < _AFTER_FAILURE_S or not replicas:
            return 0
        replica = min(replicas, key=lambda each: each.load)
        room = self.forecast.room(replica, model, generation, call.context.deadline_at - now(), replica.load + 1)
        if room is None:
            return float(replica.load < _MAX_UNMEASURED)
        usual = self.forecast.usual(model, generation).text
        return chance(usual if len(usual) >= MIN_SAMPLES else usual_elsewhere, room, generation.own_limit)


def divert(site: Site) -> Service:
    inner = site.inner()
    if (forecast := completion_forecast_of(site)) is None or len(site.stage.routes) == 1:
        return inner
    own, later = _Route(site, forecast), _later_routes(site)

    def why_divert(call: Call, generation: Generation) -> str | None:
        replica, usual = call.attempt.replica, forecast.usual(generation.model, generation).text
        room = forecast.room(replica, generation.model, generation, call.context.deadline_at - now(), replica.load + 1)
        if room is None or len(usual) < MIN_SAMPLES:
            return None
        own_chance, harm = chance(usual, room, generation.own_limit), forecast.harm(replica)
        stays = own_chance >= (max(_LEAST_CHANCE, _HARM_FACTOR * harm) if replica.load else _LEAST_CHANCE_IF_IDLE)
        able = None if stays else next((r for r in later if r.chance(call, generation, usual) >= _WOULD_FINISH), None)
        leaves = able is not None
        if not replica.load:  # it would get no new samples
            leaves = own.state.probes.refuses(now(), fits=not leaves)
        if not leaves:
            return None
        spoils = f", and it would make {harm:.1f} of the answers under way miss" * (harm >= 0.05)
        return f"{own.name} has time for {room:.0f} tokens, enough for {own_chance:.0%} of answers{spoils}."

    async def routed(call: Call) -> Reply:
        branch, context = call.branch, call.context
        may_divert = branch.role == "fallback" or (branch.role == "first" and branch.may_divert)
        generation = timed_text(site, call) if later and may_divert and not context.attempts else None
        if generation is not None and call.request.stored_id is None and (why := why_divert(call, generation)):
            call.trace.decide("divert", why)
            context.diverted_from = own.name
            raise Diverted(why)
        if context.diverted_from is None or site.route is site.stage.routes[0]:
            return await inner(call)
        call.attempt.output.note["diverted"] = own.name
        try:
            reply = await inner(call)
        except Failure as failure:
            if failure.fault is Fault.UPSTREAM:
                own.state.failed_at = now()
            raise
        if reply.is_error:
            own.state.failed_at = now()
        return reply

    return routed


def _later_routes(site: Site) -> list[_Route]:
    """The upstreams that the chain would come to next. It never gets past a step that always has an answer."""
    sites = (replace(site, route=route, shard=None) for route in site.stage.routes)
    steps = [step for step in site.stage.planned.chain if step != "cache"]
    reached = next((n for n, step in enumerate(steps) if isinstance(step, str) or not step.upstream), len(steps))
    later = list(sites)[site.stage.routes.index(site.route) + 1 : reached + 1]
    return [_Route(each, forecast) for each in later if (forecast := completion_forecast_of(each))]
