"""One pipeline's runs by id, in bounded memory."""

import random
import re
import zlib
from collections import OrderedDict
from collections.abc import Container

from gateway.core.clock import now, unix_time
from gateway.core.trace import Trace
from gateway.store.run import Reports, Run

MAX_RUNS = 100_000
_MAX_UNLINKED = 2048
_MADE_UP = re.compile(r"gw-(?P<pipeline>[0-9a-f]{8})-(?P<start>[0-9a-f]{1,16})-(?P<left>[0-9a-f]{1,12})-[0-9a-f]{8}")


class Runs:
    def __init__(self, pipeline: str, budget_s: float, last_stages: Container[str], reports: Reports) -> None:
        self.budget_s = budget_s
        self.evicted = 0  # runs forgotten early because the table was full
        self._pipeline = pipeline
        self._last_stages = last_stages
        self._reports = reports
        self._memory_s = max(60.0, 10 * budget_s)
        self._runs: OrderedDict[str, Run] = OrderedDict()
        self._unlinked: OrderedDict[str, Trace] = OrderedDict()
        self._mark = f"{zlib.crc32(pipeline.encode()):08x}"
        # Fixed, so that setting the system's clock moves no deadline.
        self._unix_offset_s = unix_time() - now()

    def __len__(self) -> int:
        return len(self._runs)

    def make_up_id(self, trace: Trace) -> str:
        """It carries its own clock, so a call that is never followed up takes no place in the table."""
        start_us, left_us = int((trace.started_at + self._unix_offset_s) * 1e6), int(max(trace.remaining_s, 0) * 1e6)
        run_id = f"gw-{self._mark}-{start_us:x}-{left_us:x}-{random.getrandbits(32):08x}"
        self._unlinked[run_id] = trace  # only so that a run's waterfall can list its first call
        if len(self._unlinked) > _MAX_UNLINKED:
            self._unlinked.popitem(last=False)
        return run_id

    def join(self, trace: Trace) -> Run:
        """Add a call to the run that its id names. A first call starts the clock from its own `remaining_s`."""
        forget_before = trace.started_at - self._memory_s
        while self._runs and next(iter(self._runs.values())).started_at < forget_before:
            self._runs.popitem(last=False)  # its timer still reports it
        run = self._runs.get(trace.budget_id)
        if run is None or run.started_at < forget_before:
            run = self._start(trace, forget_before)
        run.add(trace, is_last_stage=trace.stage in self._last_stages)
        return run

    def _start(self, trace: Trace, forget_before: float) -> Run:
        run_id, started_at, left_s = trace.budget_id, trace.started_at, trace.remaining_s
        first_call = self._unlinked.pop(run_id, None)
        made_up = _MADE_UP.fullmatch(run_id)
        made_at = int(made_up["start"], 16) / 1e6 - self._unix_offset_s if made_up else 0.0
        if made_up and made_up["pipeline"] == self._mark and made_at >= forget_before:
            started_at, left_s = min(made_at, started_at), min(int(made_up["left"], 16) / 1e6, self.budget_s)
        else:
            first_call = None
        started_unix = trace.started_unix - (trace.started_at - started_at)
        run = Run(self._pipeline, run_id, self.budget_s, started_at, started_unix, started_at + left_s, self._reports)
        if first_call is not None:
            run.add(first_call, is_last_stage=first_call.stage in self._last_stages)
        self._runs.pop(run_id, None)
        self._runs[run_id] = run
        if len(self._runs) > MAX_RUNS:
            self.evicted += 1
            self._runs.popitem(last=False)[1].settle()
        return run

    def close(self) -> None:
        """Report every run that is still open."""
        for run in self._runs.values():
            run.settle()
