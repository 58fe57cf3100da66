"""For `gateway check --live`: puts a harmless text to a guard's safety stage, and says what verdict was read."""

import asyncio
import json
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from gateway.core import now
from gateway.core.bodies.body import Body
from gateway.layers.guard.classifier import Unreadable, request_for, verdict_in
from gateway.plan.schema.guard import Guard
from gateway.plan.schema.pipeline import Stage
from gateway.plan.schema.plan import Plan
from gateway.protocols import PROTOCOLS
from gateway.protocols.http.protocol import Role

_TEXT, _PROMPT = "It is a lovely day, and I am glad to help.", "Good morning."
_PATIENCE_S = 30.0  # chosen: a model's first call may load it
_SHOWN = 200  # characters of an answer


def guards_at(plan: Plan, upstream: str) -> Iterator[tuple[str, Guard, Stage]]:
    """The guards whose checks go to this upstream, each with its own stage's name and its safety stage."""
    for name, pipeline in plan.pipelines.items():
        stages = {stage.name: stage for stage in pipeline.called}
        for stage in stages.values():
            if stage.guard is not None and stages[stage.guard.stage].upstream == upstream:
                yield f"{name}/{stage.name}", stage.guard, stages[stage.guard.stage]


async def try_guard(
    client: httpx.AsyncClient, plan: Plan, guard: Guard, safety: Stage, url: str, sent_with: dict[str, Any]
) -> tuple[bool, str]:
    """Returns whether the guard would pass the text, and what happened."""
    upstream = plan.upstreams[safety.upstreams[0]]
    protocol, request = PROTOCOLS[upstream.kind], request_for(guard, _TEXT, _PROMPT)
    role = protocol.role("POST", request.route)
    if role is not Role.STAGE and not protocol.is_listed("POST", request.route, upstream.allow):
        return False, f"{guard.path} is no inference route of kind {upstream.kind}. Check it, or use `kind: http`."
    request.body = Body(bytes(await request.upload.all_chunks()))
    request = (safety.model and protocol.with_model(request, safety.model)) or request
    assert request.body is not None
    target = protocol.locate(url, request.path) + f"?{request.query}" * bool(request.query)
    options, started_at = sent_with | {"headers": dict(request.headers) | sent_with["headers"]}, now()
    try:
        async with asyncio.timeout(_PATIENCE_S):
            response = await client.post(target, content=bytes(request.body.raw), **options)
    except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, TimeoutError):
        return False, f"{guard.path} gave no answer."
    took_ms, answer = (now() - started_at) * 1000, ascii(response.text[:_SHOWN])
    if not response.is_success:
        return False, f"{guard.path} answered {response.status_code}: {answer}. Check `path` and `request`."
    try:
        verdict = verdict_in(guard, response.content)
    except Unreadable as why:
        return False, f"{why.cause} It was {answer}."
    read = f"for {json.dumps(_TEXT)} it read {json.dumps(verdict.values)[1:-1][:_SHOWN]} in {took_ms:.0f} ms"
    if verdict.objects:
        return False, f"{read}, which is an objection. Check that `verdict` points at the unsafe class."
    if guard.above is not None and guard.above >= 1 and all(0 <= value <= 1 for value in verdict.values):
        return True, f"{read}. If that is a probability, nothing will ever be above {guard.above:g}: write 0.5 for 50%."
    is_slow = safety.budget_ms is not None and took_ms > safety.budget_ms
    return True, f"{read}, which passes." + f" That is over the budget_ms of {safety.name}." * is_slow
