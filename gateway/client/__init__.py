"""Passes an application's latency budget on to the gateway. This is the package's only public module.

    llm = attach(OpenAI(base_url="http://gateway:8700/chat/generation/v1"))
    with budget(3000):
        llm.chat.completions.create(...)

It imports nothing but the standard library.
"""

from gateway.client.current import Budget, budget, carry, headers, remaining_ms
from gateway.client.hooks import attach
from gateway.client.middleware import BudgetMiddleware

__all__ = ["Budget", "BudgetMiddleware", "attach", "budget", "carry", "headers", "remaining_ms"]
