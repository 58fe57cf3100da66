"""Puts one call's pieces of text to the safety stage, and keeps the verdicts."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

from gateway.core import Call, Outcome, now
from gateway.core.bodies.body import Document
from gateway.core.failures import Failure, Fault, Shed, TimedOut, UpstreamFailed
from gateway.core.trace import GuardRecord
from gateway.layers.call_stage import StageCaller
from gateway.layers.guard.classifier import Unreadable, request_for, verdict_in
from gateway.layers.guard.passages import Passage, last_bytes
from gateway.plan.schema.guard import Guard

Subject = Literal["input", "output"]

_AT_ONCE = 8  # chosen: a whole answer's pieces go together, and a long prompt cannot flood the safety stage
_PROMPT_SHARE = 3  # chosen: {prompt} may take a third of a check


class Checks:
    """The first objection or missing verdict is final, and no more is asked after it."""

    def __init__(self, call: Call, guard: Guard, ask: StageCaller, prompt: str) -> None:
        self._call, self._guard, self._ask = call, guard, ask
        self._prompt = last_bytes(prompt, guard.max_bytes // _PROMPT_SHARE) if guard.sends_prompt else ""
        self._piece_bytes = guard.max_bytes - len(self._prompt.encode())
        self._known, self.passed = set[str](), set[str]()
        self._waiting, self._running = deque[tuple[str, Subject]](), dict[asyncio.Task[bool | Failure], Subject]()
        self._is_whole = self._is_past_first_round = False  # of an answer that came in one piece
        self._unanswered_at_most = 0
        self.objection: Subject | None = None
        self.failure: BaseException | None = None
        self.on_verdict: Callable[[], object] | None = None
        self.record = call.trace.guard = GuardRecord()
        self._input = Passage(prompt if guard.input else "")
        self.ask_about(self._input, subject="input")

    @property
    def has_stopped(self) -> bool:
        return self.objection is not None or self.failure is not None

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    @property
    def is_checking_output(self) -> bool:
        return "output" in self._running.values() or (bool(self._waiting) and self._waiting[-1][1] == "output")

    @property
    def may_release(self) -> bool:
        """Whether text that has passed may leave."""
        return self.objection is None and self._input.passed(self.passed) == len(self._input.text)

    @property
    def _is_charged(self) -> bool:
        """With `until: first_token`, the budget covers only the wait for a stream's first text."""
        context = self._call.context
        runs_on = context.is_assembled or self._is_past_first_round or self.record.first_text_at is not None
        return not (context.until_first_token and runs_on)

    def ask_about(
        self, passage: Passage, end: int | None = None, *, only_full: bool = False, subject: Subject = "output"
    ) -> None:
        end = len(passage.text) if end is None else end
        for piece in passage.next_pieces(end, self._piece_bytes, only_full=only_full):
            if piece not in self._known:
                self._known.add(piece)
                self._waiting.append((piece, subject))
        self._unanswered_at_most = max(self._unanswered_at_most, len(self._waiting) + len(self._running))
        self._start()

    def take_over(self) -> None:
        """Notes that the caller now waits for checks alone, so that the time is the safety stage's."""
        if self._is_charged and self.record.took_over_at is None:
            self.record.took_over_at = now()

    def note_first_text(self) -> None:
        self.record.first_text_at = self.record.first_text_at or now()

    def note_objection(self) -> Document:
        """Logs the objection, and returns what `x_budget` says of it."""
        what = "the prompt" if self.objection == "input" else "the answer"
        self._call.trace.decide("filter", f"stage {self._guard.stage} objected to {what}")
        return {"guard": self.objection}

    async def pass_all(self, passages: Iterable[Passage]) -> bool:
        """Checks whole texts, and returns whether they may leave."""
        passages, changed = list(passages), asyncio.Event()
        self.on_verdict, self._is_whole = changed.set, True
        self.take_over()
        for passage in passages:
            self.ask_about(passage)
        while not self.has_stopped:
            if self.may_release and all(each.passed(self.passed) == len(each.text) for each in passages):
                return True
            changed.clear()
            await changed.wait()
        return False

    def take_failure(self) -> BaseException:
        """It is not kept, since its traceback will lead back here."""
        failure, self.failure = self.failure, None
        assert failure is not None
        return failure

    def close(self) -> None:
        self.on_verdict = None
        self._waiting.clear()
        for task in self._running:
            task.cancel()

    def _start(self) -> None:
        while self._waiting and len(self._running) < _AT_ONCE and not self.has_stopped:
            piece, subject = self._waiting.popleft()
            self._running[task := asyncio.create_task(self._check(piece))] = subject
            task.add_done_callback(partial(self._answered, piece))

    def _answered(self, piece: str, task: asyncio.Task[bool | Failure]) -> None:
        subject = self._running.pop(task)
        try:
            objects = task.result()
        except asyncio.CancelledError:
            return
        except Exception as error:  # a fault of the gateway's own, which the call raises
            self.failure = error
        else:
            self._note(piece, subject, objects)
        if self._is_whole and self._waiting and self._call.context.until_first_token:
            self._is_past_first_round, self.record.took_over_at = True, None  # so its call is charged for all of it
        self._start()
        if self.on_verdict is not None:
            self.on_verdict()

    def _note(self, piece: str, subject: Subject, objects: bool | Failure) -> None:
        if isinstance(objects, Failure):
            self.record.verdicts["none"] += 1
            self.failure = self.failure or objects
        elif objects:
            self.record.verdicts["objected"] += 1
            self.objection = self.objection or subject
        else:
            self.record.verdicts["passed"] += 1
            self.passed.add(piece)

    async def _check(self, piece: str) -> bool | Failure:
        asked_at = now()
        try:
            return await self._objects(piece)
        except Failure as failure:
            return self._no_verdict(failure, now() - asked_at)

    async def _objects(self, piece: str) -> bool:
        """Raises Failure if there is no verdict."""
        call, guard = self._call, self._guard
        call.context.buffer_usage.grow(len(piece))
        reply = await self._ask(call, request_for(guard, piece, self._prompt), is_charged=self._is_charged)
        reply.close(reply.outcome if reply.stream is None else Outcome.CANCELLED)
        if reply.outcome in (Outcome.STATIC, Outcome.SKIPPED):
            raise Unreadable("Its upstream did not answer, and a fixed answer does not count.")
        if reply.status >= 300 or reply.stream is not None:
            raise Unreadable(f"It answered {reply.status}{', with a stream' * (reply.stream is not None)}.")
        objects = verdict_in(guard, reply.body).objects
        if reply.outcome is Outcome.PARTIAL and not objects:
            raise Unreadable("Its answer was cut short.")
        return objects

    def _no_verdict(self, failure: Failure, took_s: float) -> Failure:
        cause = (
            f"Its guard got no verdict, so the unchecked text was dropped. (Stage {self._guard.stage}, "
            f"after {took_s * 1000:.0f} ms: {failure.cause})"
        )
        if isinstance(failure, TimedOut) and (count := self._unanswered_at_most) > _AT_ONCE:
            cause += f" It needed {count} checks together, of which {_AT_ONCE} go at once: raise guard.max_bytes."
        if isinstance(failure, TimedOut):
            return TimedOut("no_verdict", cause, Fault.GATEWAY)
        if isinstance(failure, Shed):
            return Shed("no_verdict", cause, failure.retry_after_s, sent=True)
        return UpstreamFailed("no_verdict", cause)
