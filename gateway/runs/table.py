"""One pipeline's runs by id, in bounded memory."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Container
from functools import partial

from cachetools import FIFOCache

from gateway.core.trace import Trace
from gateway.plan.schedule import StageTime
from gateway.runs.ids import RunIds
from gateway.runs.pauses import Pauses
from gateway.runs.run import Reports, Run
from gateway.runs.shared_runs import Clock, SharedRuns
from gateway.store.link import Link

MAX_RUNS = 100_000
_MAX_UNLINKED, _MAX_UNLINKED_STREAMS = 2048, 20_000
_ASK_SHARE = 0.1  # of a run's budget


class Runs:
    def __init__(self, pipeline: str, reports: Reports) -> None:
        self.evicted = 0  # runs forgotten early because the table was full
        self._pipeline, self._reports, self._ids = pipeline, reports, RunIds(pipeline)
        self._runs: OrderedDict[str, Run] = OrderedDict()
        self._unlinked: OrderedDict[str, Trace] = OrderedDict()
        self._unlinked_streams: FIFOCache[str, Trace] = FIFOCache(_MAX_UNLINKED_STREAMS)  # their pauses count
        self.follow(0, (), None, has_pauses=False)

    def follow(self, budget_s: float, last_stages: Container[str], link: Link | None, *, has_pauses: bool) -> None:
        """A plan, from now on. Runs under way keep their clocks."""
        self._last_stages, self._memory_s = last_stages, max(60.0, 10 * budget_s)
        self._shared = None if link is None else SharedRuns(link, self._pipeline, self._memory_s)
        self._has_pauses = has_pauses

    def __len__(self) -> int:
        return len(self._runs)

    def make_up_id(self, trace: Trace) -> str:
        run_id = self._ids.make_up(trace.started_unix, trace.remaining_s)
        self._unlinked[run_id] = trace  # only so that a run's waterfall can list its first call
        if len(self._unlinked) > _MAX_UNLINKED:
            self._unlinked.popitem(last=False)
        return run_id

    async def join(self, trace: Trace, time: StageTime, *, is_correlated: bool) -> Run:
        """Add a call to the run that its id names. A first call starts the clock from its own `remaining_s`."""
        # A trace or a session may span many runs.
        may_restart, run = is_correlated and not time.depth, self._remembered(trace.budget_id, trace)
        if is_new := run is None or (may_restart and run.has_ended):
            run = self._start(trace)
        assert run is not None
        try:
            if self._shared is not None:
                budget_s, is_known = time.budget_ms / 1000 if time.budget_ms else trace.budget_s, not is_new
                offered = self._new(trace) if may_restart and is_known else run
                pauses = None if run.pauses is None else self._shared.pauses.fetch(run.id, run.pauses)
                if (is_new and run.is_ours) or is_correlated:
                    run.others = self._shared
                    run.claim = self._shared.claim(offered, partial(self._agree, offered), may_restart=may_restart)
                if pauses is not None and run.claim is None:  # otherwise it comes before the claim's answer
                    await self._shared.link.wait_for(pauses, budget_s)
                is_in_doubt = not await self._has_answered(run, budget_s) and is_correlated and is_known
                if is_in_doubt and run.may_be_over(is_first_stage=may_restart):
                    self._keep(offered if may_restart else self._new(trace))
        finally:  # even if its caller has left, or nothing would ever report the run
            run = self._runs.get(run.id, run)
            run.add(trace, is_last_stage=time.is_last, is_correlated=is_correlated)
        return run

    def saw_stream(self, trace: Trace) -> None:
        """Of which only the first token counts."""
        if not trace.linked:
            self._unlinked_streams[trace.budget_id] = trace
        if self._shared is not None:
            self._shared.pauses.tell(trace)
            trace.on_finish.append(partial(self._shared.pauses.tell, trace))

    def pauses_of(self, entry: Trace) -> Pauses | None:
        """Until the application begins to answer, other gateways' streams are asked for now and then."""
        run = self._runs.get(entry.budget_id)
        if run is not None and run.pauses is not None and self._shared is not None:
            asyncio.get_running_loop().call_later(entry.allowance_s / 2, _poll_pauses, entry, self._shared, run.pauses)
        return None if run is None else run.pauses

    async def _has_answered(self, run: Run, budget_s: float) -> bool:
        if (claim := run.claim) is None or self._shared is None:
            return True
        await self._shared.link.wait_for(claim, budget_s)
        if claim.done() and run.claim is claim:
            run.claim = None
        return claim.done() and claim.result() is not None

    def enter(self, trace: Trace, margin_s: float) -> None:
        """Start a run at its entry call, under an id that tells other gateways its clock and not to count it."""
        trace.budget_id = self._ids.make_up(trace.started_unix, trace.remaining_s - margin_s, is_of_entry=True)
        self._remembered(trace.budget_id, trace)
        run = self._entered(trace, margin_s)
        run.token = run.id
        run.enter(trace, is_correlated=False)

    async def enter_as(self, run_id: str, trace: Trace, margin_s: float) -> bool:
        """The same under a `correlate` id. False if that would join or displace a run under way."""
        known = self._remembered(run_id, trace)
        can_ask = self._shared is not None and self._shared.link.state == "up"
        if self._ids.read(run_id) or (known is not None and not known.has_ended and (known.is_ours or not can_ask)):
            return False
        trace.budget_id = run_id
        run, clocks = self._entered(trace, margin_s), list[Clock]()
        try:
            if self._shared is not None:
                claim = self._shared.claim(run, clocks.append, may_restart=True)
                await self._shared.link.wait_for(claim, trace.budget_s)
        finally:
            is_free = not clocks or clocks[0].token == run.token
            run.enter(trace, is_correlated=True) if is_free else self._agree(run, clocks[0])
        return is_free

    def _entered(self, trace: Trace, margin_s: float) -> Run:
        run = self._keep(self._new(trace))
        run.is_entered, run.margin_s = True, margin_s
        return run

    def is_made_up(self, run_id: str) -> bool:
        return self._ids.read(run_id) is not None

    def is_of_another_pipeline(self, run_id: str) -> bool:
        return self._ids.is_of_another_pipeline(run_id)

    def _remembered(self, run_id: str, trace: Trace) -> Run | None:
        forget_before = trace.started_at - self._memory_s
        while self._runs and (oldest := next(iter(self._runs.values()))).started_at < forget_before:
            if oldest.last_active_at >= forget_before:
                self._runs.move_to_end(oldest.id)
                break
            self._runs.popitem(last=False)  # its timer still reports it
        run = self._runs.get(run_id)
        return run if run is not None and run.last_active_at >= forget_before else None

    def _new(self, trace: Trace) -> Run:
        times = trace.started_at, trace.started_unix, trace.started_at + trace.remaining_s
        token = f"{random.getrandbits(64):016x}"
        run = Run(self._pipeline, trace.budget_id, trace.budget_s, *times, self._reports, self._shared, token)
        run.pauses = Pauses() if self._has_pauses else None
        return run

    def _start(self, trace: Trace) -> Run:
        run, made_up = self._new(trace), self._ids.read(trace.budget_id)
        first_call = self._unlinked_streams.pop(run.id, self._unlinked.pop(run.id, None))
        if made_up is None:
            return self._keep(run)
        # The system's clock may have been set since, so an id's own time counts only if its call is not known here.
        age_s = trace.started_at - first_call.started_at if first_call else trace.started_unix - made_up.started_unix
        if age_s <= self._memory_s:
            run.set_clock(trace.started_at - max(age_s, 0), min(made_up.had_s, trace.budget_s))
            if made_up.is_of_entry:
                run.hand_over(run.id)
            elif first_call is not None:
                run.add(first_call, is_last_stage=first_call.stage in self._last_stages, is_correlated=False)
        return self._keep(run)

    def _keep(self, run: Run) -> Run:
        if (earlier := self._runs.pop(run.id, None)) is not None:
            earlier.supersede()
        self._runs[run.id] = run
        if len(self._runs) > MAX_RUNS:
            self.evicted += 1
            self._runs.popitem(last=False)[1].settle()
        return run

    def _agree(self, offered: Run, clock: Clock) -> None:
        """With the store, on which run has this id. Its answer may come after the call has gone on."""
        run = self._runs.get(offered.id)
        if run is not None and run.token != clock.token:
            if clock.token == offered.token:
                run = self._keep(offered)
            else:
                if run.is_agreed:  # another gateway has started the id's next run
                    times = run.started_at, run.started_unix, run.deadline_at
                    later = Run(run.pipeline, run.id, run.budget_s, *times, self._reports, self._shared)
                    later.pauses, run = run.pauses, self._keep(later)
                run.set_clock(clock.started_at, min(clock.had_s, run.budget_s))
                run.is_entered, run.margin_s = clock.margin_s is not None, clock.margin_s or 0
                run.hand_over(clock.token)
        if run is not None:
            run.is_agreed = True

    def collect(self) -> None:
        """Before `close`: ask for the calls that other gateways have had of the open runs."""
        for run in self._runs.values():
            run.collect()

    def close(self) -> None:
        """Report every run that is still open."""
        for run in self._runs.values():
            run.settle()


def _poll_pauses(entry: Trace, shared: SharedRuns, pauses: Pauses) -> None:
    if entry.ended_at is None and entry.first_token_at is None:
        shared.pauses.fetch(entry.budget_id, pauses)
        asyncio.get_running_loop().call_later(_ASK_SHARE * entry.budget_s, _poll_pauses, entry, shared, pauses)
