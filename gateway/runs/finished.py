"""The runs that are over. Each keeps only its clock, packed into bytes, so that a late call stays late."""

import marshal
import struct
from collections import OrderedDict
from collections.abc import Callable

from gateway.runs.clock import RunClock
from gateway.runs.pauses import Pauses
from gateway.runs.run import Run, RunState

# When it was last active; the clock's four times; its answered calls; and five flags.
_FIXED = struct.Struct("<dddddI?????")
_LAST_ACTIVE_AT = struct.Struct("<d")


class FinishedRuns:
    def __init__(self) -> None:
        self._packed: OrderedDict[str, bytes] = OrderedDict()  # the oldest first

    def __len__(self) -> int:
        return len(self._packed)

    def add(self, run: Run) -> None:
        clock, sharing = run.clock, run.sharing
        times = clock.last_active_at, clock.started_at, clock.started_unix, clock.deadline_at, clock.margin_s
        flags = run.state is RunState.SETTLED, run.is_entered, run.has_ended, sharing.is_ours, sharing.is_agreed
        pauses = None if clock.pauses is None else clock.pauses.saved()
        rest = None if sharing.token == run.id else sharing.token, pauses
        self._packed[run.id] = _FIXED.pack(*times, run.answered, *flags) + marshal.dumps(rest)

    def take(self, run_id: str, new_run: Callable[[RunClock, str], Run]) -> Run | None:
        """Removes a run and rebuilds it, for a late call. `new_run` takes its clock and its token."""
        if (packed := self._packed.pop(run_id, None)) is None:
            return None
        _, started_at, started_unix, deadline_at, margin_s, answered, is_settled, *flags = _FIXED.unpack_from(packed)
        token, pauses = marshal.loads(packed[_FIXED.size :])
        clock = RunClock(started_at, started_unix, deadline_at, pauses and Pauses(*pauses), margin_s)
        run = new_run(clock, token or run_id)
        run.is_entered, run.has_ended, run.sharing.is_ours, run.sharing.is_agreed = flags
        run.state, run.answered = RunState.SETTLED if is_settled else RunState.OPEN, answered
        return run

    def forget(self, run_id: str) -> None:
        self._packed.pop(run_id, None)

    def forget_oldest(self) -> None:
        self._packed.popitem(last=False)

    def forget_before(self, at: float) -> None:
        while self._packed and _LAST_ACTIVE_AT.unpack_from(next(iter(self._packed.values())))[0] < at:
            self.forget_oldest()
