"""`finish.brief`: asks for a short answer when the usual one would not fit."""

from gateway.core import Call, Reply, Service, now
from gateway.forecast.completion import MIN_SAMPLES, chance
from gateway.layers.finishing.lengths import completion_forecast_of, timed_text
from gateway.layers.site import Site

_USUAL = 0.5  # the usual answer is the median one
_WORDS_PER_TOKEN = 0.75  # the usual rule of thumb for English
_MARGIN = 0.75  # chosen: models write more than they are asked to
_FEWEST_WORDS = 5  # chosen: no sentence of use is shorter


def ask_briefly(site: Site) -> Service:
    inner, finish = site.inner(), site.route.generation.finish
    if (forecast := completion_forecast_of(site)) is None or finish is None or (brief := finish.brief) is None:
        return inner

    async def asked(call: Call) -> Reply:
        if (generation := timed_text(site, call)) is None:
            return await inner(call)
        replica, usual = call.attempt.replica, forecast.usual(generation.model, generation).text
        room = forecast.room(replica, generation.model, generation, call.context.deadline_at - now(), replica.load)
        if room is None or len(usual) < MIN_SAMPLES or chance(usual, room, generation.own_limit) >= _USUAL:
            return await inner(call)
        words = max(int(room * _WORDS_PER_TOKEN * _MARGIN), _FEWEST_WORDS)
        if (document := generation.with_instruction(brief.replace("{words}", str(words)))) is None:
            return await inner(call)
        call.trace.decide("brief", f"{words} words, since the usual answer is longer than {room:.0f} tokens")
        call.attempt.output.note["brief"] = words
        return await inner(call.with_request(call.request.with_document(document)))

    return asked
