"""A pipelined connection to the shared store. No call depends on it: an answer may be missing, and waits are short."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from gateway.core import now

Command = tuple[bytes | str | int, ...]
Send = Callable[[list[Command]], Awaitable[list[Any]]]

MAX_WAITING_BYTES = 16 << 20  # memory bound
_COMMAND_BYTES = 1024  # about what one takes, without its values
_GIVE_UP_S = 1.0  # chosen: far longer than a working store takes to answer
_SLOW_ANSWERS = 3  # in a row; chosen: one or two may be chance
_BUDGET_SHARE = 0.1  # chosen: a wait for the store leaves a call most of its budget

_notices = logging.getLogger("gateway")


class StoreFailed(Exception):
    pass


class _Asked(NamedTuple):
    command: Command
    answer: asyncio.Future[Any]
    is_heartbeat: bool


class Link:
    """Pipelines commands: those asked during one batch go in the next, so one connection serves any rate, in order."""

    def __init__(self, send: Send, address: str, prefix: str, timeout_s: float) -> None:
        self.address, self.prefix, self.timeout_s = address, prefix, timeout_s
        self.error: str | None = "It has not answered yet."
        self.misses = 0  # times that a call went on without it
        self._send = send
        self._waiting: list[_Asked] = []
        self._waiting_bytes = 0
        self._has_work = asyncio.Event()
        self._sent_at: float | None = None
        self._slow_answers = 0  # in a row
        self._was_down = False

    @property
    def state(self) -> str:
        return "down" if self.error else "slow" if self._slow_answers >= _SLOW_ANSWERS else "up"

    def ask(self, *command: bytes | str | int, is_heartbeat: bool = False) -> asyncio.Future[Any]:
        """Queue a command. Its result is None if the store fails or refuses. Heartbeats decide whether it is up."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        size = _COMMAND_BYTES + sum(len(part) for part in command if isinstance(part, bytes))
        if not is_heartbeat and (self.error or self._waiting_bytes + size > MAX_WAITING_BYTES):
            answer.set_result(None)
        else:
            self._waiting.append(_Asked(command, answer, is_heartbeat))
            self._waiting_bytes += size
            self._has_work.set()
        return answer

    async def wait_for(self, answer: asyncio.Future[Any], budget_s: float) -> None:
        """Wait briefly for an answer, unless it is unlikely to come. It is never cancelled: a late one is of use."""
        is_stalled = self._sent_at is not None and now() - self._sent_at > self.timeout_s
        if self.state == "up" and not (answer.done() or is_stalled):
            await asyncio.wait([answer], timeout=min(self.timeout_s, _BUDGET_SHARE * budget_s))
        self.misses += bool(self.error) or not answer.done()

    async def run(self) -> None:
        """Send the queued commands until cancelled."""
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                await self._send_waiting()
        finally:
            self.error = "It is no longer used."
            self._answer(self._take(), [])

    def _take(self) -> list[_Asked]:
        batch, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return batch

    async def _send_waiting(self) -> None:
        batch, results = self._take(), []
        self._sent_at = now()
        try:
            async with asyncio.timeout(max(_GIVE_UP_S, 2 * self.timeout_s)):
                results = await self._send([asked.command for asked in batch])
        except (StoreFailed, TimeoutError) as error:
            self._change_to(str(error) or "It does not answer.")
        else:
            self._slow_answers = self._slow_answers + 1 if now() - self._sent_at > self.timeout_s else 0
            for asked, result in zip(batch, results, strict=True):
                if asked.is_heartbeat:
                    why = str(result) if isinstance(result, StoreFailed) else "It does not answer as Valkey would."
                    self._change_to(None if isinstance(result, list) else why)
        finally:
            self._sent_at = None
            self._answer(batch, results)

    def _answer(self, batch: list[_Asked], results: list[Any]) -> None:
        for asked, result in zip_longest(batch, results):
            if not asked.answer.done():
                asked.answer.set_result(result if isinstance(result, list) else None)  # each script gives a list

    def _change_to(self, error: str | None) -> None:
        if error and not self._was_down:
            _notices.warning("The store at %s cannot be used, so this gateway goes on alone. %s", self.address, error)
        elif self._was_down and not error:
            _notices.warning("The store at %s is in use again.", self.address)
        self.error, self._was_down = error, bool(error)
