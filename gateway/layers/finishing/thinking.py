"""Limits a reasoning model's thinking so that its answer has time, in whichever way its server obeys."""

from functools import partial
from typing import get_args

from gateway.core import Call, Outcome, Output, Reply, Service, now
from gateway.core.bodies.body import Document
from gateway.forecast.completion import UsualLengths
from gateway.layers.finishing.lengths import completion_forecast_of, timed_text
from gateway.layers.generation.cap import REFUSALS
from gateway.layers.site import Site
from gateway.protocols.generation.edits import ThinkingLimit
from gateway.protocols.generation.quirks import Quirks
from gateway.protocols.generation.request import Generation

# Chosen: the answer gets a quarter more than nine in ten have needed, or half of the time while that is not known.
_ANSWER_QUANTILE, _HEADROOM, _UNKNOWN_SHARE = 0.9, 1.25, 0.5
_MOST_FOR_THINKING = 0.85  # chosen: of the tokens that have time, since the pace may drop
_SURELY_FITS, _PROBABLY_FITS = 0.98, 0.5  # chosen: a budget spares the thoughts that fit, but turning it off does not
_FEW_TOKENS = 16  # chosen: no thought of use is shorter, and a server may add so many to close one
_MEASURE_EVERY_S = 300.0  # chosen: with thinking off nothing shows whether it would fit now, and a trial may be lost


def limit_thinking(site: Site) -> Service:
    inner = site.inner()
    if (forecast := completion_forecast_of(site)) is None:
        return inner

    async def fitted(call: Call) -> Reply:
        if (generation := timed_text(site, call)) is None:
            return await inner(call)
        replica, output, model = call.attempt.replica, call.attempt.output, generation.model
        usual, quirks = forecast.usual(model, generation), forecast.paces[replica].of(model).quirks
        if usual.thought.share_within(0) == 1 or not usual.thought:
            return await inner(call)
        room = forecast.room(replica, model, generation, call.context.deadline_at - now(), replica.load)
        tokens, refused = _tokens_for_thinking(usual, room or 0), None
        for limit, document in _edits(generation, usual, quirks, tokens) if room is not None else ():
            mark: Document = {"thinking_budget": tokens} if limit == "budget" else {"thinking": limit}
            output.note |= mark
            call.trace.decide("limit_thinking", f"{limit}: {tokens} tokens of thought have time")
            learn = partial(_check_obeyed, quirks, output, limit, tokens)
            try:
                reply = await inner(call.with_request(call.request.with_document(document)))
            except BaseException:
                learn()
                raise
            if reply.status not in REFUSALS:
                learn() if reply.stream is None else reply.on_close(learn)
                break
            reply.close(Outcome.ERROR)
            output.note, refused = {k: v for k, v in output.note.items() if k not in mark}, [*(refused or ()), limit]
        else:
            reply = await inner(call)
        for limit in (refused or ()) if reply.status not in REFUSALS else ():  # otherwise the request is at fault
            quirks.saw_useless(now(), limit)
        return reply

    return fitted


def _tokens_for_thinking(usual: UsualLengths, room: float) -> int:
    needed = usual.text.quantile(_ANSWER_QUANTILE)
    for_answer = _UNKNOWN_SHARE * room if needed is None else _HEADROOM * needed
    return max(int(min(room - for_answer, _MOST_FOR_THINKING * room)), 0)


def _edits(
    generation: Generation, usual: UsualLengths, quirks: Quirks, tokens: int
) -> list[tuple[ThinkingLimit, Document]]:
    """The edits to try in turn; none if the thinking fits."""
    fits = usual.thought.share_within(tokens)
    if fits >= _SURELY_FITS or (0 < generation.thinking_budget <= tokens and fits >= _PROBABLY_FITS):
        return []
    limits = [limit for limit in get_args(ThinkingLimit) if quirks.may_take(now(), limit)]
    tokens = min(tokens, generation.thinking_budget or tokens)
    edits = {limit: edit for limit in limits if (edit := generation.with_thinking(limit, tokens)) is not None}
    if tokens < _FEW_TOKENS and len(edits) > 1:
        edits.pop("budget", None)
    is_due = "budget" not in edits and now() - usual.thought.sampled_at >= _MEASURE_EVERY_S
    if is_due:
        usual.thought.sampled_at = now()  # so that only one call is risked
    return [each for each in edits.items() if each[0] == "budget" or not (is_due or fits >= _PROBABLY_FITS)]


def _check_obeyed(quirks: Quirks, output: Output, limit: ThinkingLimit, tokens: int, _: Outcome | None = None) -> None:
    """Servers ignore the fields that they do not know, so only the answer shows whether one was read."""
    thought = (output.tokens or 0) - (output.text_tokens or 0)
    if limit != "low" and thought > (tokens if limit == "budget" else 0) + _FEW_TOKENS:
        quirks.saw_useless(now(), limit)
