"""How long to leave something alone after it has failed."""

from random import Random

_LONGEST_S = 60.0  # chosen: under Envoy's and Finagle's 300 s, since a small pool misses each replica
_JITTER = 0.2  # as in gRPC's connection backoff, but only upwards


class Backoff:
    """Doubles while failures follow one another. Jitter keeps several gateways from probing together."""

    def __init__(self, shortest_s: float, rng: Random) -> None:
        self._shortest_s = self._next_s = shortest_s
        self._rng = rng
        self.until = float("-inf")

    def begin(self, now: float) -> None:
        self.until = now + self._next_s * self._rng.uniform(1, 1 + _JITTER)
        self._next_s = min(2 * self._next_s, max(_LONGEST_S, self._shortest_s))

    def forgive(self) -> None:
        self._next_s = self._shortest_s
