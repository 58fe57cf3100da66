"""Runs copies of one call side by side. The first success wins, and nothing is left of the others."""

import asyncio
import contextlib
import math
from typing import Self

from gateway.core import Branch, Call, Classification, Outcome, Reply, Service, now
from gateway.core.attempt import BranchRole
from gateway.core.call import settled
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.timers import PRECISION_S, Timer

_COPY_MAY_DO_BETTER = (Classification.OVERLOADED, Classification.FAILED)


class Contender(Branch):
    def __init__(self, race: "Race", service: Service, call: Call, role: BranchRole | None) -> None:
        super().__init__(call.branch, role)
        self._race, self.started_at = race, now()
        self.ready_at: float | None = None  # its first token, or its whole answer
        self.lost_at: float | None = None
        self.is_thinking = False
        self.failure: Failure | None = None
        self.task = asyncio.create_task(_run(service, call.with_branch(self), is_copy=role is not None))

    def began(self, is_answer: bool) -> None:
        """An answer that the gateway assembles returns only at its end, but it has won at its first token."""
        if self not in self._race.running:
            return
        self.is_thinking = not is_answer
        if self.ready_at is None and (is_answer or self._race.reasoning_wins):
            self.ready_at = now()
            self._race.drop_all_but(self)
        super().began(is_answer)

    def restarted(self) -> None:
        self.ready_at, self.is_thinking = None, False
        self._race.changed.set()
        super().restarted()


class Race:
    """Use it with `async with`, which cancels what is still running and waits for it."""

    def __init__(self, *, reasoning_wins: bool = True) -> None:
        """Without `reasoning_wins`, a contender has begun only at the first token of its answer."""
        self.reasoning_wins, self.changed = reasoning_wins, asyncio.Event()
        self.contenders: list[Contender] = []
        self.running: list[Contender] = []
        self.winner: Contender | None = None
        self._error_reply: Reply | None = None  # the caller's answer, unless a copy does better

    def start(self, service: Service, call: Call, role: BranchRole | None = None) -> Contender:
        """With no role, it is the call itself; with one, it is a copy that only a good answer justifies."""
        contender = Contender(self, service, call, role)
        contender.task.add_done_callback(lambda _: self.changed.set())
        self.contenders.append(contender)
        self.running.append(contender)
        return contender

    async def until(self, at: float = math.inf) -> Reply | None:
        """The winner's reply. None once all have failed, or at `at` if none has begun to write by then."""
        timer = Timer(at, self.changed.set) if at < math.inf else None
        try:
            while (reply := self._collect()) is None and self.running:
                if now() >= at - PRECISION_S and not any(each.ready_at for each in self.running):
                    break
                self.changed.clear()
                await self.changed.wait()
                if timer is not None and now() < at - PRECISION_S:  # it may have been the timer, a little early
                    timer.cancel()
                    timer = Timer(at, self.changed.set)
            return reply
        finally:
            if timer is not None:
                timer.cancel()

    def _collect(self) -> Reply | None:
        for contender in [each for each in self.running if each.task.done()]:
            self.running.remove(contender)
            if isinstance(result := contender.task.result(), Failure):
                contender.failure = result
            elif self.running and result.classification in _COPY_MAY_DO_BETTER and result.stream is None:
                self._error_reply = result
            else:
                self.winner, contender.ready_at = contender, contender.ready_at or now()
                self.drop_all_but(contender)
                return result
        return None if self.running else self._error_reply

    def drop_all_but(self, kept: Contender | None) -> None:
        for loser in (each for each in self.running if each is not kept):
            is_later = kept is not None and kept.started_at > loser.started_at
            loser.lost_at, loser.is_overtaken = now(), is_later and not loser.is_thinking  # thought is not slowness
            loser.task.cancel()
            loser.task.add_done_callback(close_unread)
        self.running = [each for each in self.running if each is kept]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.drop_all_but(None)
        contenders, winner, self.contenders, self.winner = self.contenders, self.winner, [], None
        is_returned = False
        try:
            if unfinished := [each.task for each in contenders if not each.task.done()]:
                await asyncio.wait(unfinished)
            is_returned = error_type is None
        finally:
            if winner is not None and not is_returned:
                close_unread(winner.task)


async def _run(service: Service, call: Call, *, is_copy: bool) -> Reply | Failure:
    result = await settled(service, call)
    if is_copy and isinstance(result, Reply) and result.is_error:
        result.close(Outcome.CANCELLED)
        return UpstreamFailed("upstream_refused", f"The upstream answered {result.status_name}.")
    return result


def close_unread(task: asyncio.Future[Reply | Failure]) -> None:
    """A done-callback for a task whose result nobody is waiting for any more."""
    # A cancelled task keeps its error, and with it the call's frames, until it is asked for its result.
    with contextlib.suppress(asyncio.CancelledError):
        if isinstance(result := task.result(), Reply):
            result.close(Outcome.CANCELLED)
