"""Lets a model load. Ollama gives up loading when the caller leaves, so short deadlines would keep it cold for ever."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from gateway.core import Call, Reply, Service, now
from gateway.core.call import settled, unwrap
from gateway.core.failures import Failure
from gateway.core.registry import Owner
from gateway.core.timers import PRECISION_S
from gateway.forecast.pace import MAX_MODELS
from gateway.layers.resilience.race import close_unread
from gateway.layers.site import Site
from gateway.upstreams.per_replica import PerReplica

_UNANSWERED_CALLS = 3  # chosen: fewer in a row may be stragglers
_LONGEST_S = 300.0  # the default of OLLAMA_LOAD_TIMEOUT
_PAUSE_S = 60.0  # chosen: between two, so that a server that is only slow gets little work that nobody waits for


@dataclass(slots=True)
class _Model:
    unanswered: int = 0  # calls in a row that timed out before the server had sent anything
    task: asyncio.Task[Reply | Failure] | None = None
    next_at: float = -math.inf

    def ran_on(self, limit: asyncio.TimerHandle, task: asyncio.Task[Reply | Failure]) -> None:
        limit.cancel()
        close_unread(task)  # the head of an answer shows that the model is loaded
        self.unanswered, self.task, self.next_at = 0, None, now() + _PAUSE_S


def run_on(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol
    make = partial(PerReplica[LRUCache[str, _Model]], partial(LRUCache, MAX_MODELS))
    models = site.shared.registry.get("loading_models", Owner(), make)

    async def outliving(call: Call, model: _Model) -> Reply:
        task = model.task = asyncio.create_task(settled(inner, call))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            call.trace.decide("run_on", f"{model.unanswered} calls in a row got nothing, so its model may be loading")
            limit = asyncio.get_running_loop().call_later(_LONGEST_S, task.cancel)
            task.add_done_callback(partial(model.ran_on, limit))
            raise
        model.task = None
        return unwrap(task.result())

    async def watched(call: Call) -> Reply:
        known, sent_at = models[call.attempt.replica], now()
        model = known.get(protocol.model(call.request) or "") if known else None
        is_free = call.request.repeatable and call.request.body is not None
        is_due = model and model.unanswered >= _UNANSWERED_CALLS and model.task is None and now() >= model.next_at
        try:
            reply = await (outliving(call, model) if model and is_due and is_free else inner(call))
        except asyncio.CancelledError:
            due_at = min(call.context.deadline_at, sent_at + site.stage.timeouts.first_token_s)
            if call.branch.was_overtaken or now() >= due_at - PRECISION_S:  # and not because the caller left
                known.setdefault(protocol.model(call.request) or "", _Model()).unanswered += 1
            raise
        if model is not None:
            model.unanswered = 0
        return reply

    return watched if protocol.loads_on_first_use else inner
