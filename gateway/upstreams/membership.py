"""Which of an upstream's replicas may take calls. Every stage that calls the upstream shares this."""

import math
import zlib
from dataclasses import dataclass, field
from random import Random

from cachetools import LRUCache

from gateway.core.call import Replica
from gateway.upstreams.backoff import Rest
from gateway.upstreams.health_signal import ERRORS, TIMEOUTS, Verdict
from gateway.upstreams.per_replica import PerReplica

MAX_SEQUENCES = 100_000
MAX_STORED_IDS = 20_000

_FAILURES_TO_EJECT = 5
_FAILED_CHECKS = 2
_PROBATION_CALLS = 3
_REST_S = 5.0
_FIRST_SHARE = 0.1


@dataclass(slots=True)
class Standing:
    rest: Rest
    is_new: bool = True  # nothing has looked after it yet
    is_checked: bool = False  # it has a health route, and some stage that enforces
    is_ejected: bool = False
    is_cold: bool = False  # it has not been checked and warmed since it was new or out
    has_passed_check: bool = False
    failed_checks: int = 0
    failures: int = 0  # in a row
    has_failed_call: bool = False  # since its last check
    was_unreachable: bool = False  # the same, with no connection made
    probation: int = 0  # good calls still needed before a single failure no longer ejects it
    ejections: int = 0
    admissions: int = 0
    ramp_began: float = float("-inf")
    last_used_at: float = float("-inf")
    prefixes: LRUCache[int, bool] = field(default_factory=lambda: LRUCache(20_000))

    @property
    def is_down(self) -> bool:
        return self.failed_checks >= _FAILED_CHECKS

    @property
    def state(self) -> str:
        return "down" if self.is_down else "ejected" if self.is_ejected else "warming" if self.is_cold else "ready"


class Pool:
    def __init__(self, replicas: list[Replica], ramp_s: float, luck: Random) -> None:
        self.replicas = replicas
        self.standings = PerReplica(lambda: Standing(Rest(_REST_S, luck)))
        self._ramp_s = ramp_s
        self._luck = luck
        self._sequences: LRUCache[bytes, Replica] = LRUCache(MAX_SEQUENCES)
        self.stored_on: LRUCache[str, Replica] = LRUCache(MAX_STORED_IDS)
        self.recovered_at = -math.inf  # when a replica last showed that it is back

    def replace(self, replicas: list[Replica], ramp_s: float) -> None:
        """Those that it has already keep their standing, and the calls under way on the others end as they would."""
        known = {(replica.url, replica.host): replica for replica in self.replicas}
        self.replicas, self._ramp_s = [known.pop((each.url, each.host), each) for each in replicas], ramp_s
        for gone in known.values():
            self.standings[gone].failed_checks = _FAILED_CHECKS

    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if self.standings[replica].state == "ready"]

    def usable(self) -> list[Replica]:
        """Never empty: a pool that is all dead is the breaker's business."""
        if len(self.replicas) == 1:
            return self.replicas
        return self.ready() or [each for each in self.replicas if not self.standings[each].is_down] or self.replicas

    def ramped(self, replicas: list[Replica], now: float) -> list[Replica]:
        """A replica that has just come back sits out most calls, then fewer and fewer."""
        return [replica for replica in replicas if self._takes_part(replica, now)] or replicas

    def _takes_part(self, replica: Replica, now: float) -> bool:
        ramped_s = now - self.standings[replica].ramp_began
        return ramped_s >= self._ramp_s or self._luck.random() < max(ramped_s / self._ramp_s, _FIRST_SHARE)

    def has_lost_home(self, sequence: bytes) -> bool:
        return sequence in self._sequences and self.standings[self._sequences[sequence]].is_down

    def home_of(self, sequence: bytes) -> Replica:
        """Hashed, so that gateways agree; then remembered, so that a replica's return moves no sequence."""
        home = self._sequences.get(sequence)
        if home is None or self.has_lost_home(sequence):
            weights = {
                replica: Random(zlib.crc32(sequence + replica.url.encode())).random() for replica in self.usable()
            }
            home = self._sequences[sequence] = max(weights, key=weights.__getitem__)
        return home

    def likely_to_have(self, stored_id: str) -> list[Replica]:
        """All of them, the likeliest first. One that is ejected may still be the only one that has it."""
        known, usable = self.stored_on.get(stored_id), self.usable()
        return sorted(self.replicas, key=lambda replica: (replica is not known, replica not in usable))

    def report(self, replica: Replica, verdict: Verdict, now: float) -> bool:
        """True if this ejects it."""
        standing = self.standings[replica]
        if verdict in (*ERRORS, *TIMEOUTS):
            replica.answered_at, standing.has_failed_call = -math.inf, True
        if verdict is Verdict.GOOD:
            standing.failures, standing.probation = 0, max(standing.probation - 1, 0)
            if not (standing.probation or standing.is_ejected):
                standing.rest.forgive()
        if verdict not in (Verdict.FAILED, *TIMEOUTS) or standing.state != "ready":
            return False
        standing.failures += 1
        # At most half, so that the survivors are not crushed by a fault that they share.
        has_room = 2 * (len(self.ready()) - 1) >= len(self.replicas)
        if not (has_room and (standing.probation or standing.failures >= _FAILURES_TO_EJECT)):
            return False
        standing.is_ejected = standing.is_cold = True
        standing.ejections += 1
        standing.rest.begin(now)
        return True

    def report_check(self, replica: Replica, now: float, *, passed: bool) -> None:
        standing = self.standings[replica]
        if passed and (standing.failed_checks or standing.was_unreachable):
            self.recovered_at = now
        standing.has_failed_call = standing.was_unreachable = False
        standing.has_passed_check |= passed
        # One failed check may be a hiccup, but not on a replica that has never been up: that one is still loading.
        weight = 1 if standing.has_passed_check else _FAILED_CHECKS
        standing.failed_checks = 0 if passed else standing.failed_checks + weight
        if standing.is_down:
            standing.is_cold = True
            standing.prefixes.clear()

    def admit(self, replica: Replica, now: float) -> None:
        standing = self.standings[replica]
        if self.ready():
            standing.ramp_began = now
        standing.probation = _PROBATION_CALLS if standing.is_ejected else 0
        standing.is_ejected = standing.is_cold = False
        standing.failures = 0
        standing.admissions += 1
        self.recovered_at = now
