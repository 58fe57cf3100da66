"""The data plane: gives each call a handler and a task, under the plan in force."""

import asyncio

from gateway.core.http import headers as h
from gateway.server.caller import Caller
from gateway.server.cors import CorsPolicy
from gateway.server.handler import Handler, Serving
from gateway.server.keys import Keys
from gateway.stack.stacks import Stacks
from gateway.telemetry.recorder import Recorder


class Proxy(Serving):
    def __init__(self, stacks: Stacks, recorder: Recorder) -> None:
        super().__init__(stacks, recorder)
        self.loop_lag = stacks.dependencies.loop_lag
        self._handlers: dict[Handler, asyncio.Task[None]] = {}
        self.follow(stacks)

    def follow(self, stacks: Stacks) -> None:
        """Commits the stacks, and sends new calls to them. Calls under way go on in the stacks in which they began."""
        stacks.commit()
        self.stacks, self.keys = stacks, Keys(stacks.plan.auth) if stacks.plan.auth else None
        self.cors = CorsPolicy(stacks.plan.cors) if stacks.plan.cors else None
        self.max_body_bytes = int(stacks.plan.limits.max_body_mb * (1 << 20))
        self.buffers.limit_bytes = max(stacks.plan.limits.buffer_mb * (1 << 20), 2 * self.max_body_bytes)

    def serve(self, caller: Caller) -> asyncio.Task[None]:
        """Starts a call. Its clock runs from now."""
        handler = Handler(self, caller)
        task = self._handlers[handler] = asyncio.create_task(self._handle(handler, caller))
        return task

    async def _handle(self, handler: Handler, caller: Caller) -> None:
        try:
            # Before keys and routes: a browser sends no key with it, and would hide a 404 for the call itself.
            if self.cors is not None and h.is_preflight(caller.head.method, caller.head.headers):
                reply = self.cors.preflight(caller.head.headers)
                caller.answer(reply, reply.headers)
                await caller.room()
                caller.close()
            else:
                await handler.run(self._handlers[handler])
        finally:
            del self._handlers[handler]

    @property
    def has_entry_calls(self) -> bool:
        return any(handler.is_with_application for handler in self._handlers)

    def end_streams(self) -> None:
        """Ends every open stream the way its deadline would."""
        for handler in self._handlers:
            handler.end_stream()

    async def cancel_calls(self) -> None:
        if tasks := list(self._handlers.values()):
            for handler in self._handlers:
                handler.cancel()
            await asyncio.wait(tasks, timeout=1)
