"""A run's clock: when it started, when its time is up, and for how long it has stood still."""

from dataclasses import dataclass

from gateway.core import now
from gateway.runs.pauses import Pauses


@dataclass(slots=True, eq=False)
class RunClock:
    started_at: float
    started_unix: float
    deadline_at: float  # if it never pauses
    pauses: Pauses | None = None  # only in a pipeline that has `until: first_token`
    margin_s: float = 0.0  # its stages end this much sooner, for the application to answer in time

    @property
    def had_s(self) -> float:
        return self.deadline_at - self.started_at

    @property
    def paused_s(self) -> float:
        return 0 if self.pauses is None else self.pauses.between(self.started_at, now())

    @property
    def last_active_at(self) -> float:
        """The start of the run, or the end of its last pause. The table remembers it from then."""
        return self.started_at if self.pauses is None else max(self.started_at, self.pauses.last_end)

    def less_pauses(self, at: float) -> float:
        """That moment as this clock shows it."""
        return at if self.pauses is None else at - self.pauses.between(self.started_at, at)

    def set(self, started_at: float, had_s: float) -> None:
        self.started_unix += started_at - self.started_at
        self.started_at, self.deadline_at = started_at, started_at + had_s
