"""Learns how long a stage's answers are, and keeps the list of those that each replica is writing."""

from collections.abc import Callable
from functools import partial

from gateway.core import Call, Output, Reply, Service, now
from gateway.core.registry import Owner
from gateway.forecast.completion import CompletionForecast, UnderWay, UsualLengths
from gateway.layers.site import Site
from gateway.protocols.generation.request import Generation
from gateway.upstreams.per_replica import PerReplica


def completion_forecast_of(site: Site) -> CompletionForecast | None:
    """The route's forecast, or None where the plan does not ask to finish answers."""
    if site.route.generation.finish is None or not site.protocol.generates:
        return None
    # Stages share this, since a call of one slows the answers of all.
    under_way = site.shared.registry.get("under_way", Owner(), lambda: PerReplica[dict[Output, UnderWay]](dict))
    make = partial(CompletionForecast, site.route.generation.guess, site.shared.paces, under_way)
    return site.state("completion", make, (site.route.model, site.route.generation.guess))


def timed_text(site: Site, call: Call) -> Generation | None:
    """The call's request, if it asks for one new plain text, all of which must come within the allowance."""
    generation, context = site.protocol.generation(call.request), call.context
    if generation is None or context.until_first_token or context.continued_from is not None:
        return None
    return generation if generation.is_one_text and not generation.has_tools else None


async def watched(inner: Service, call: Call, on_end: Callable[[], None]) -> Reply:
    """Sends the call, and calls `on_end` once its attempt's output is complete, however it ends."""
    try:
        reply = await inner(call)
    except BaseException:
        on_end()
        raise
    on_end() if reply.stream is None else reply.on_close(lambda _: on_end())
    return reply


def learn_lengths(site: Site) -> Service:
    inner = site.inner()
    if (forecast := completion_forecast_of(site)) is None:
        return inner

    async def measured(call: Call) -> Reply:
        if (generation := timed_text(site, call)) is None:
            return await inner(call)
        replica, output, usual = call.attempt.replica, call.attempt.output, forecast.usual(generation.model, generation)
        answers, pace = forecast.under_way[replica], forecast.paces[replica].of(generation.model)
        answers[output] = UnderWay(pace, usual.text, generation.own_limit, call.context.deadline_at)

        def ended() -> None:
            answers.pop(output, None)
            _learn(usual, output)

        return await watched(inner, call, ended)

    return measured


def _learn(usual: UsualLengths, output: Output) -> None:
    if not output.tokens or output.text_tokens is None:
        return
    if output.text_tokens:  # one that was asked to be brief would have been longer too
        usual.text.saw(now(), output.text_tokens, was_stopped=not output.is_finished or "brief" in output.note)
    if "thinking" not in output.note:
        thought, budget = output.tokens - output.text_tokens, output.note.get("thinking_budget")
        is_at_budget = isinstance(budget, int) and thought >= budget - 2  # its markers count, but are not sent
        usual.thought.saw(now(), thought, was_stopped=is_at_budget or not (output.text_tokens or output.is_finished))
