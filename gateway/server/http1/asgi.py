"""The little of ASGI that the data plane needs."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# ASGI cannot say "this body is incomplete" without a traceback, so the server puts a function for it in the scope.
HANG_UP = "gateway.hang_up"
# In the scope of a request that has arrived whole. It takes a function to call if the caller leaves, which saves
# a task that would wait in `receive` only for that.
ON_LEAVE = "gateway.on_leave"
