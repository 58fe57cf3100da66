"""Runs copies of one call side by side. The first success wins, and nothing is left of the others."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Self

from gateway.core.call import Branch, Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.timers import Timer
from gateway.core.trace import nothing

_BUSY_OR_BROKEN = (424, 429)


@dataclass(slots=True, eq=False)
class Runner:
    branch: Branch
    started_at: float
    task: asyncio.Task[Reply] = field(init=False)
    ready_at: float | None = None  # its first token, or its whole answer
    is_thinking: bool = False
    lost_at: float | None = None
    failure: Failure | None = None


class Race:
    def __init__(self, call: Call, *, reasoning_wins: bool = True) -> None:
        """Without `reasoning_wins`, a runner has begun only at the first token of its answer."""
        self._call, self._reasoning_wins = call, reasoning_wins
        self._running: list[Runner] = []
        self._news = asyncio.Event()
        self._prize: Reply | None = None
        self._consolation: Reply | None = None  # the caller's answer, unless a copy does better
        self.runners: list[Runner] = []
        self.winner: Runner | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def start(self, service: Service, call: Call, role: str | None = None) -> Runner:
        """With no role, it is the call itself; with one, it is a copy that only a good answer justifies."""
        runner = Runner(Branch(role or call.branch.role), now())
        runner.branch.on_begin, runner.branch.on_relapse = partial(self._began, runner), partial(self._relapsed, runner)
        runner.task = asyncio.create_task(_run(service, call._replace(branch=runner.branch), is_copy=role is not None))
        runner.task.add_done_callback(lambda _: self._news.set())
        self.runners.append(runner)
        self._running.append(runner)
        return runner

    async def until(self, at: float = math.inf) -> Reply | None:
        """The winner's reply. None once all have failed, or at `at` if none has begun to write by then."""
        timer = Timer(at, self._news.set) if at < math.inf else None
        try:
            while (reply := self._collect()) is None and self._running:
                if now() >= at - 0.001 and not any(runner.ready_at for runner in self._running):
                    break
                self._news.clear()
                await self._news.wait()
                if timer is not None and now() < at - 0.001:  # it may have been the timer, a little early
                    timer.cancel()
                    timer = Timer(at, self._news.set)
            return reply
        finally:
            if timer is not None:
                timer.cancel()

    def _collect(self) -> Reply | None:
        for runner in [runner for runner in self._running if runner.task.done()]:
            self._running.remove(runner)
            try:
                reply = runner.task.result()
            except Failure as failure:
                runner.failure = failure
                continue
            if self._running and reply.status in _BUSY_OR_BROKEN and reply.stream is None:
                self._consolation = reply
                continue
            self.winner, runner.ready_at, self._prize = runner, runner.ready_at or now(), reply
            self._drop_all_but(runner)
            return reply
        return None if self._running else self._consolation

    def _began(self, runner: Runner, is_answer: bool) -> None:
        """An answer that the gateway assembles returns only at its end, but it has won at its first token."""
        if runner not in self._running:
            return
        runner.is_thinking = not is_answer
        if runner.ready_at is None and (is_answer or self._reasoning_wins):
            runner.ready_at = now()
            self._drop_all_but(runner)
        self._call.branch.on_begin(is_answer)

    def _relapsed(self, runner: Runner) -> None:
        runner.ready_at, runner.is_thinking = None, False
        self._news.set()
        self._call.branch.on_relapse()

    def _drop_all_but(self, kept: Runner | None) -> None:
        for runner in self._running:
            if runner is not kept:
                runner.lost_at = now()
                is_later = kept is not None and kept.started_at > runner.started_at
                runner.branch.was_overtaken = is_later and not runner.is_thinking  # long thought is not a slow server
                runner.task.cancel()
                runner.task.add_done_callback(close_unread)
        self._running = [runner for runner in self._running if runner is kept]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._drop_all_but(None)
        try:
            if unfinished := [runner.task for runner in self.runners if not runner.task.done()]:
                await asyncio.wait(unfinished)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            if error is not None and self._prize is not None:
                self._prize.close(Outcome.CANCELLED)
            self._untie()

    def _untie(self) -> None:
        """Reference cycles would wait for a full collection, whose pause makes other calls late."""
        for runner in self.runners:
            runner.branch.on_begin = runner.branch.on_relapse = nothing
            runner.failure = None
            del runner.task


async def _run(service: Service, call: Call, *, is_copy: bool) -> Reply:
    reply = await service(call)
    if is_copy and reply.status >= 400:
        reply.close(Outcome.CANCELLED)
        raise UpstreamFailed("upstream_refused", f"The upstream answered {reply.status}.")
    return reply


def close_unread(task: asyncio.Future[Reply]) -> None:
    """A done-callback for a task whose reply nobody is waiting for any more."""
    if not task.cancelled() and task.exception() is None:
        task.result().close(Outcome.CANCELLED)
