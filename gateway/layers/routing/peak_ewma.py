"""Which replica is likely to answer one stage's next call soonest. Pools are small, so all are compared."""

import math
import zlib
from dataclasses import dataclass, field

from gateway.core import Replica
from gateway.upstreams.membership import Membership
from gateway.upstreams.per_replica import PerReplica

_DECAY_S = 10.0  # as in Finagle's peak EWMA balancer
_TYPICAL_TOKENS = 50  # chosen: a short answer, to weigh pace against first-token time
_CLEARLY_WORSE = 2.0  # chosen: the highest cost, against the best replica's, that a warm prefix cache makes up for
_PREFIX_BLOCK_BYTES, _PREFIX_BLOCKS = 1024, 64  # chosen: a shorter prefix saves little; and a bound on hashing


@dataclass(slots=True)
class _PeakAverage:
    """An exponentially weighted average that jumps to any sample above it."""

    value: float = 0.0
    at: float = -math.inf

    def weight(self, now: float) -> float:
        return math.exp((self.at - now) / _DECAY_S)

    def add(self, now: float, sample: float) -> None:
        weight = self.weight(now)
        self.value, self.at = max(sample, self.value * weight + sample * (1 - weight)), now

    def at_least(self, now: float, sample: float) -> None:
        if sample > self.value * self.weight(now):
            self.value, self.at = sample, now


@dataclass(slots=True)
class Speed:
    admission: int = 0
    wait: _PeakAverage = field(default_factory=_PeakAverage)  # for the first token, or the whole of a plain answer
    per_token: _PeakAverage = field(default_factory=_PeakAverage)

    @property
    def last_known_s(self) -> float:
        return self.wait.value + _TYPICAL_TOKENS * self.per_token.value

    def aged_s(self, now: float) -> float:
        """The estimate, decayed since its last sample so that an avoided replica is tried again."""
        wait, per_token = self.wait, self.per_token
        return wait.value * wait.weight(now) + _TYPICAL_TOKENS * per_token.value * per_token.weight(now)


class PeakEwma:
    def __init__(self, members: Membership) -> None:
        self._members = members
        self._speeds = PerReplica(Speed)

    def speed_of(self, replica: Replica) -> Speed:
        """The replica's estimate. It is reset on readmission, or old failures would keep calls away."""
        if self._speeds[replica].admission != (admission := self._members.states[replica].admissions):
            self._speeds[replica] = Speed(admission)
        return self._speeds[replica]

    def among(
        self, queues_s: dict[Replica, float], now: float, *, generates: bool, prompt: bytes
    ) -> tuple[Replica, bool]:
        """The replica, and whether it was preferred to a quicker one for its prefix cache.

        `queues_s` has the candidates, each with the likely wait in its own queue.
        """
        replicas = list(queues_s)

        def load_factor(replica: Replica) -> float:
            # A batching server slows far less than in proportion to its load, and its pace already shows that.
            return math.sqrt(load_of(replica, now) + 1) if generates else load_of(replica, now) + 1

        def cost(replica: Replica) -> tuple[float, float, float]:
            speed, load = self.speed_of(replica), replica.server_load(now)
            # One call at a time finds out how fast an unknown replica is.
            expected_s = speed.aged_s(now) if speed.last_known_s or not replica.in_flight else math.inf
            if load is not None and (load.others or load.queued):  # its gauges will say when it is worth another try
                known_s = filter(None, (self.speed_of(each).last_known_s for each in replicas))
                expected_s = max(expected_s, min(known_s, default=0)) + queues_s[replica]
            last_used_at = self._members.states[replica].last_used_at
            return expected_s * load_factor(replica), load_of(replica, now), last_used_at

        chosen = quickest = min(replicas, key=cost)
        if prefixes := _prefixes(prompt):
            warm = max(replicas, key=lambda replica: (self._known_blocks(replica, prefixes), -cost(replica)[0]))
            if self._known_blocks(warm, prefixes) > self._known_blocks(chosen, prefixes):
                # Without ageing, or any replica that has been idle for a while would look clearly better.
                warm_s, chosen_s = (self.speed_of(each).last_known_s + queues_s[each] for each in (warm, chosen))
                slowness = warm_s / chosen_s if warm_s and chosen_s else 1
                if slowness * load_factor(warm) <= _CLEARLY_WORSE * load_factor(chosen):
                    chosen = warm
            self._members.states[chosen].prefixes.update(dict.fromkeys(prefixes, True))
        return chosen, chosen is not quickest

    def _known_blocks(self, replica: Replica, prefixes: list[int]) -> int:
        seen = self._members.states[replica].prefixes
        return next((count for count, prefix in enumerate(prefixes) if prefix not in seen), len(prefixes))


def load_of(replica: Replica, now: float) -> float:
    """The gateway's calls as they are now, and other callers' as the server last reported them."""
    load = replica.server_load(now)
    return replica.in_flight if load is None else replica.in_flight + load.others


def _prefixes(prompt: bytes) -> list[int]:
    """A running hash at each whole block."""
    hashes = [0]
    for block in range(min(len(prompt) // _PREFIX_BLOCK_BYTES, _PREFIX_BLOCKS)):
        hashes.append(zlib.crc32(prompt[block * _PREFIX_BLOCK_BYTES : (block + 1) * _PREFIX_BLOCK_BYTES], hashes[-1]))
    return hashes[1:]
