"""Answers "will this call finish in the time left?" for admission, retries, fallbacks and batches."""

import math
from collections.abc import Callable
from enum import StrEnum, auto

from gateway.core import Call, Replica, Request, now
from gateway.core.attempt import ServerLoad
from gateway.forecast.latency import LatencyEstimate
from gateway.plan.compile import GenerationSpec
from gateway.protocols.generation.request import Generation
from gateway.protocols.http.protocol import HttpProtocol


class WaitKind(StrEnum):
    """What a call waits for. Each kind has its own estimate."""

    PLAIN = auto()  # for an answer, or for its first byte
    OPENING = auto()  # for a session to open, which says nothing of how long work takes
    FIRST_TOKEN = auto()
    SIZED_TO_FIT = auto()  # for all of a generated answer, which the cap makes as long as the time allows
    WHOLE_TEXT = auto()  # for all of a generated answer of whatever length


UsableFor = Callable[[Request], list[Replica]]

_FOR_TOKENS = (WaitKind.FIRST_TOKEN, WaitKind.SIZED_TO_FIT)
_QUEUE_WEIGHT = 0.3  # chosen: a few calls show how fast other callers' requests leave a queue
_QUEUE_DOUBT = 0.5  # chosen: that wait is a rough guess, and a call is refused only if half of it is too long


def assembles(spec: GenerationSpec, generation: Generation, *, saves_cpu: bool) -> bool:
    """Whether to stream from the upstream on behalf of a caller that did not ask for it, to have text to cut."""
    if saves_cpu and spec.may_cap and generation.can_cap:
        return False
    return spec.may_edit and spec.may_cut and not generation.streamed and generation.can_assemble


class Forecast:
    """What one stage has measured of one upstream, or of those of its replicas that have one model."""

    def __init__(self, protocol: HttpProtocol, spec: GenerationSpec, usable: UsableFor | None = None) -> None:
        """`usable` gives the replicas that could take a request, if their own queues are to count."""
        self._protocol, self._spec, self._usable = protocol, spec, usable
        self._s_per_queued: float | None = None  # the wait for each request in a server's own queue
        self._estimates = {
            wait: LatencyEstimate(spec.guess.first_token_s if wait is WaitKind.FIRST_TOKEN else None)
            for wait in WaitKind
        }
        self.whole_answer = LatencyEstimate()  # from sending to the last token
        self.per_token = LatencyEstimate(spec.guess.s_per_token)

    def wait_kind(self, call: Call) -> WaitKind:
        generation = self._protocol.generation(call.request)
        if generation is None:
            return WaitKind.OPENING if call.context.is_session else WaitKind.PLAIN
        if generation.streams_each_token or assembles(self._spec, generation, saves_cpu=call.context.saves_cpu):
            return WaitKind.FIRST_TOKEN
        return WaitKind.SIZED_TO_FIT if self._spec.may_cap and generation.can_cap else WaitKind.WHOLE_TEXT

    def of(self, wait: WaitKind) -> LatencyEstimate:
        # A capped answer can be as short as its first token, however long the others were.
        return self._estimates[WaitKind.FIRST_TOKEN if wait is WaitKind.SIZED_TO_FIT else wait]

    def saw_queue(self, load: ServerLoad, waited_s: float) -> None:
        """Learns from the first token of a call that was sent to a server with a queue."""
        sample_s = waited_s / (load.queued + 1)
        known_s = sample_s if self._s_per_queued is None else self._s_per_queued
        self._s_per_queued = known_s + _QUEUE_WEIGHT * (sample_s - known_s)

    def queue_wait_s(self, replica: Replica) -> float:
        """The likely wait in the server's own queue. The gateway's calls alone are in its other estimates already."""
        if (load := replica.server_load(now())) is None or not (load.queued and load.others):
            return 0
        if self._s_per_queued is not None:
            return load.queued * self._s_per_queued
        return load.queued * (self.whole_answer.typical_s(now()) or 0) / max(load.running, 1)

    def need_s(self, call: Call) -> float | None:
        """The least time in which a useful answer is likely; None while that is not known."""
        return _longer(self._need_s(self.wait_kind(call)), self._least_queue_s(call))

    def _least_queue_s(self, call: Call) -> float:
        replicas = () if self._usable is None else self._usable(call.request)
        return _QUEUE_DOUBT * min(map(self.queue_wait_s, replicas), default=0)

    def _need_s(self, wait: WaitKind) -> float | None:
        typical_s = self.of(wait).typical_s(now())
        if typical_s is None or wait not in _FOR_TOKENS or not self._spec.may_cap:
            return typical_s
        return typical_s + (self._spec.fewest_tokens - 1) * (self.per_token.typical_s(now()) or 0)

    def shortfall(self, call: Call, first_token_s: float = math.inf) -> str | None:
        """Why the call is not worth sending, if it is not. `first_token_s` is the longest wait for a first token."""
        wait, queue_s = self.wait_kind(call), self._least_queue_s(call)
        need_s, left_s = _longer(self._need_s(wait), queue_s), call.context.deadline_at - now()
        if wait is WaitKind.FIRST_TOKEN and queue_s > first_token_s:
            left_s = min(left_s, first_token_s)
        fits = need_s is None or need_s <= left_s
        if wait not in (WaitKind.PLAIN, WaitKind.OPENING):
            self.per_token.probes.refuses(now(), fits=fits)  # so that a faster pace ends the diversion too
        if not self.of(wait).probes.refuses(now(), fits=fits) or need_s is None:
            return None
        return f"The upstream needs about {need_s * 1000:.0f} ms and {max(left_s, 0) * 1000:.0f} ms were left."


def _longer(need_s: float | None, queue_s: float) -> float | None:
    return max(need_s or 0, queue_s) if queue_s else need_s
