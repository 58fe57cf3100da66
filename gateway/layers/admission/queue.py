"""Calls that wait for a slot: by priority, then the runs furthest along, then in order of arrival."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gateway.core import Priority

_MAX_PROGRESS = 16  # memory bound: the ranks stay few, however long an agent loops


class Rank(NamedTuple):
    """Lower goes first."""

    priority: Priority
    less_progress: int

    @classmethod
    def of(cls, priority: Priority, progress: int) -> "Rank":
        return cls(priority, -min(progress, _MAX_PROGRESS))


@dataclass(slots=True, eq=False)
class Waiter:
    rank: Rank
    give_up_at: float  # later, it could not finish
    standing_at: float  # if it is still here then, this is an overload and not a burst
    short_queue_s: float  # a queue with no more slot time than this is never an overload
    work_s: float  # the time for which it will probably hold its slot; 0 if that is not known
    wake: Callable[[], None]


class Queue:
    def __init__(self) -> None:
        self._classes: dict[Rank, dict[Waiter, None]] = {}
        self._work_s: dict[Rank, float] = {}

    def __len__(self) -> int:
        return sum(map(len, self._classes.values()))

    def __iter__(self) -> Iterator[Waiter]:
        return (waiter for waiters in self._classes.values() for waiter in waiters)

    def add(self, waiter: Waiter) -> None:
        self._classes.setdefault(waiter.rank, {})[waiter] = None
        self._work_s[waiter.rank] = self._work_s.get(waiter.rank, 0) + waiter.work_s

    def discard(self, waiter: Waiter) -> None:
        if waiter in (waiters := self._classes.get(waiter.rank, {})):
            del waiters[waiter]
            self._work_s[waiter.rank] -= waiter.work_s
            if not waiters:
                del self._classes[waiter.rank], self._work_s[waiter.rank]

    def first(self, now: float) -> Waiter | None:
        """The next waiter to serve: FIFO, but LIFO in an overload, where the oldest have no time to spare."""
        if not self._classes:
            return None
        rank = min(self._classes)
        return next(reversed(self._classes[rank]) if self.is_standing(rank, now) else iter(self._classes[rank]))

    def last(self, now: float) -> Waiter:
        """The waiter that would be served last. The queue must not be empty."""
        rank = max(self._classes)
        return next(iter(self._classes[rank]) if self.is_standing(rank, now) else reversed(self._classes[rank]))

    def is_standing(self, rank: Rank, now: float) -> bool:
        """Whether this rank has a standing queue, in CoDel's sense. A short one is exempt: LIFO would starve it."""
        if rank not in self._classes or (oldest := next(iter(self._classes[rank]))).standing_at > now:
            return False
        return not 0 < self.work_ahead_s(rank, with_equals=True) <= oldest.short_queue_s

    def work_ahead_s(self, rank: Rank, *, with_equals: bool) -> float:
        return sum(work_s for other, work_s in self._work_s.items() if other < rank or (with_equals and other == rank))
