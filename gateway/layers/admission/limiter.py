"""The slots of one upstream or pool: who holds them, who gets the next, and who must give one up."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gateway.core import PRIORITIES, Priority
from gateway.core.tenant import NOBODY, Tenant
from gateway.layers.admission.adaptive_limit import Limit
from gateway.layers.admission.queue import Queue, Rank, Waiter

# A slot that high priority has preempted stays reserved for it, or each of its calls would cut an answer.
_PREEMPTED_FOR_S, _MAX_PREEMPTED_SHARE = 2.0, 0.25  # chosen: about one generation, and most slots stay shared


@dataclass(slots=True, eq=False)
class Slot:
    priority: Priority
    epoch: int  # of the limit under which it was given
    tenant: Tenant
    expected_s: float
    taken_at: float
    is_abandoned: bool = False  # nobody waits for its work, but the server goes on with it
    cut: Callable[[], bool] | None = None  # ends its answer validly, or returns False


class ConcurrencyLimiter:
    def __init__(self, name: str) -> None:
        self.name, self.limit, self.queue = name, Limit(1), Queue()
        self.slots: dict[Slot, None] = {}  # oldest first
        self._reserve, self._max_queue, self._preempts = 0, 0, False
        self._granted: dict[Waiter, Slot] = {}
        self._held = dict.fromkeys(Priority, 0)
        self._busy_s = dict.fromkeys(Priority, 0.0)
        self._counted_at = 0.0
        self._preempted, self._preempted_at = 0, 0.0

    def follow(self, limit: Limit, reserve: int, max_queue: int, now: float, *, preempts: bool) -> None:
        """Apply new settings. Slots that are held stay held, and count against the new limit."""
        self.limit, self._reserve, self._max_queue, self._preempts = limit, reserve, max_queue, preempts
        self._hand_out(now)

    @property
    def _reserved(self) -> int:
        return self._reserve + min(self._preempted, int(_MAX_PREEMPTED_SHARE * (self.limit.value - self._reserve)))

    def size_for(self, priority: Priority) -> int:
        return self.limit.value if priority is Priority.HIGH else max(self.limit.value - self._reserved, 1)

    def has_room(self, priority: Priority) -> bool:
        others = len(self.slots) - self._held[Priority.HIGH]
        return len(self.slots) < self.limit.value and (priority is Priority.HIGH or others < self.size_for(priority))

    def take(self, priority: Priority, now: float, tenant: Tenant = NOBODY, expected_s: float = 0) -> Slot | None:
        """Take a slot if one is still free after the waiters have been served."""
        self._hand_out(now)
        return self._occupy(priority, now, tenant, expected_s) if self.has_room(priority) else None

    def keep_for_abandoned(self, priority: Priority, now: float, tenant: Tenant) -> Slot:
        """Take a slot even over the limit, for work that the server is already doing."""
        slot = self._occupy(priority, now, tenant, 0)
        slot.is_abandoned = True
        return slot

    def release(self, slot: Slot, now: float) -> None:
        """Free the slot for the next waiter. Idempotent."""
        self._vacate(slot, now)
        self._hand_out(now)

    def _hand_out(self, now: float) -> None:
        if self._preempted and (steps := int((now - self._preempted_at) / _PREEMPTED_FOR_S)):
            self._preempted, self._preempted_at = max(self._preempted - steps, 0), now
        while len(self.slots) < self.limit.value and (waiter := self.queue.first(now)) is not None:
            if not self.has_room(waiter.rank.priority):
                return
            self._dismiss(waiter, self._slot_for(waiter, now) if now <= waiter.give_up_at else None)

    def join(self, waiter: Waiter, now: float) -> None:
        """Queue the waiter. It is woken when it gets a slot or is dropped, which may be at once."""
        self.queue.add(waiter)
        if len(self.queue) > self._max_queue:
            self._dismiss(self.queue.last(now), None)

    def leave(self, waiter: Waiter) -> Slot | None:
        """End a wait, and return the slot that was granted, if any. Every waiter must call this."""
        self.queue.discard(waiter)
        return self._granted.pop(waiter, None)

    def may_preempt(self, priority: Priority) -> bool:
        return self._preempts and any(count for other, count in self._held.items() if other > priority)

    def preempt(self, waiter: Waiter, now: float) -> bool:
        """Cut the oldest generation of the lowest priority, and give its slot to the waiter."""
        lower = (slot for slot in self.slots if slot.priority > waiter.rank.priority)
        for slot in sorted(lower, key=lambda slot: -slot.priority):
            if slot.cut is not None and slot.cut():
                if waiter.rank.priority is Priority.HIGH:
                    self._preempted, self._preempted_at = self._reserved - self._reserve + 1, now
                self._vacate(slot, now)
                self._dismiss(waiter, self._slot_for(waiter, now))
                return True
        return False

    def wait_s(self, rank: Rank, now: float, *, behind_equals: bool = True) -> float:
        """About how long a newcomer would wait. It leaves out the calls that are running, so it errs low."""
        return self.queue.work_ahead_s(rank, now, with_equals=behind_equals) / self.size_for(rank.priority)

    def busy_s(self, priority: Priority, now: float) -> float:
        """All the slot time so far of this priority and those above it."""
        self._count(now)
        return sum(busy_s for other, busy_s in self._busy_s.items() if other <= priority)

    def holders(self) -> dict[str, int]:
        counts = Counter("abandoned" if slot.is_abandoned else slot.priority.word for slot in self.slots)
        return {holder: counts[holder] for holder in (*PRIORITIES, "abandoned")}

    def waiting(self) -> dict[str, int]:
        counts = Counter(waiter.rank.priority for waiter in self.queue)
        return {priority.word: counts[priority] for priority in Priority}

    def _dismiss(self, waiter: Waiter, slot: Slot | None) -> None:
        self.queue.discard(waiter)
        if slot is not None:
            self._granted[waiter] = slot
        waiter.wake()

    def _slot_for(self, waiter: Waiter, now: float) -> Slot:
        return self._occupy(waiter.rank.priority, now, waiter.rank.tenant, waiter.work_s)

    def _occupy(self, priority: Priority, now: float, tenant: Tenant, expected_s: float) -> Slot:
        self._count(now)
        slot = Slot(priority, self.limit.epoch, tenant, expected_s, now)
        self.queue.shares[priority].took(tenant, expected_s, now)
        self.slots[slot] = None
        self._held[priority] += 1
        self.limit.saw_load(len(self.slots) + max(self._reserved - self._held[Priority.HIGH], 0))
        return slot

    def _vacate(self, slot: Slot, now: float) -> None:
        if slot in self.slots:
            self._count(now)
            del self.slots[slot]
            self._held[slot.priority] -= 1
            self.queue.shares[slot.priority].gave_back(slot.tenant, slot.expected_s, now - slot.taken_at, now)
        slot.cut = None  # it points at the call

    def _count(self, now: float) -> None:
        for priority, held in self._held.items():
            self._busy_s[priority] += held * (now - self._counted_at)
        self._counted_at = now
