"""Where a run's time goes, with calls that overlap counted once."""

_MAX_UNCOUNTED = 1000  # a memory bound


class CriticalPath:
    def __init__(self, started_at: float) -> None:
        self.stages_s: dict[str, float] = {}
        self.application_s = 0.0  # no call was under way
        self._counted_until = started_at
        self._uncounted: list[tuple[float, float, str]] = []

    def add(self, stage: str, started_at: float, ended_at: float, *, is_last_under_way: bool) -> None:
        self._uncounted.append((ended_at, started_at, stage))
        if is_last_under_way or len(self._uncounted) >= _MAX_UNCOUNTED:
            self._count()

    def end_at(self, ended_at: float) -> None:
        """Ends the path at the application's answer, which comes after its last call."""
        if self._uncounted:
            self._count()
        self.application_s += max(ended_at - self._counted_until, 0)
        self._counted_until = max(ended_at, self._counted_until)

    def _count(self) -> None:
        """Each moment goes to the call under way that ends last, since that is the one the run waits for."""
        calls, self._uncounted = sorted(self._uncounted, reverse=True), []
        floor = self._counted_until
        self._counted_until = cursor = max(calls[0][0], floor)
        for ended_at, started_at, stage in calls:
            ended_at, started_at = max(ended_at, floor), max(started_at, floor)
            self.application_s += max(cursor - ended_at, 0)
            self.stages_s[stage] = self.stages_s.get(stage, 0) + max(min(ended_at, cursor) - started_at, 0)
            cursor = min(cursor, started_at)
        self.application_s += cursor - floor
