"""Opens a budget for each request that an ASGI application receives."""

import math
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from gateway.client.current import PRIORITIES, budget, is_usable_id

Scope = MutableMapping[str, Any]
App = Callable[[Scope, Any, Any], Awaitable[None]]


class BudgetMiddleware:
    """The budget is the request's `X-Remaining-Budget-Ms`, and at most `ms`. With neither it has no limit.

    With `trust_ids=False`, callers cannot choose the run that their calls join.
    """

    def __init__(self, app: App, ms: float = math.inf, *, trust_ids: bool = True) -> None:
        self.app, self._ms, self._trusts_ids = app, ms, trust_ids

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        given: dict[bytes, list[str]] = {}
        for name, value in scope["headers"]:
            given.setdefault(name.lower(), []).append(value.decode("latin-1").strip())
        stated_ms = (_number(part) for value in given.get(b"x-remaining-budget-ms", ()) for part in value.split(", "))
        asked = [value.lower() for value in given.get(b"x-budget-priority", ())]
        priority = next((each for each in reversed(PRIORITIES) if each in asked), None)
        with budget(min([self._ms, *stated_ms]), run_id=self._run_id(given), priority=priority):
            await self.app(scope, receive, send)

    def _run_id(self, given: dict[bytes, list[str]]) -> str | None:
        # A service that is a stage may be called twice in one run, and each of those is a run of its own.
        is_stage = "latency-budget-gateway" in "".join(given.get(b"via", ())) and b"x-budget-entry" not in given
        run_id = next(iter(given.get(b"x-budget-id", ())), None)
        return run_id if self._trusts_ids and not is_stage and is_usable_id(run_id) else None


def _number(text: str) -> float:
    """Parse a header's number, or return infinity: a bad header must not fail the application's request."""
    try:
        return number if math.isfinite(number := float(text)) else math.inf
    except ValueError:
        return math.inf
