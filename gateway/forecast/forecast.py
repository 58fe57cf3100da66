"""Answers "will this call finish in the time left?" for admission, retries, fallbacks and batches."""

from enum import StrEnum, auto

from gateway.core import Call, now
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


_FOR_TOKENS = (WaitKind.FIRST_TOKEN, WaitKind.SIZED_TO_FIT)


def assembles(spec: GenerationSpec, generation: Generation, *, saves_cpu: bool) -> bool:
    """Whether to stream from the upstream on behalf of a caller that did not ask for it, to have text to cut."""
    if saves_cpu and spec.may_cap and generation.can_cap:
        return False
    return spec.may_edit and spec.may_cut and not generation.streamed and generation.can_assemble


class Forecast:
    """What one stage has measured of one upstream."""

    def __init__(self, protocol: HttpProtocol, spec: GenerationSpec) -> None:
        self._protocol, self._spec = protocol, spec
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

    def need_s(self, call: Call) -> float | None:
        """The least time in which a useful answer is likely; None while that is not known."""
        return self._need_s(self.wait_kind(call))

    def _need_s(self, wait: WaitKind) -> float | None:
        typical_s = self.of(wait).typical_s(now())
        if typical_s is None or wait not in _FOR_TOKENS or not self._spec.may_cap:
            return typical_s
        return typical_s + (self._spec.fewest_tokens - 1) * (self.per_token.typical_s(now()) or 0)

    def shortfall(self, call: Call) -> str | None:
        """Why the call is not worth sending, if it is not."""
        wait = self.wait_kind(call)
        need_s, left_s = self._need_s(wait), call.context.deadline_at - now()
        fits = need_s is None or need_s <= left_s
        if wait not in (WaitKind.PLAIN, WaitKind.OPENING):
            self.per_token.probes.refuses(now(), fits=fits)  # so that a faster pace ends the diversion too
        if not self.of(wait).probes.refuses(now(), fits=fits) or need_s is None:
            return None
        return f"The upstream needs about {need_s * 1000:.0f} ms and {max(left_s, 0) * 1000:.0f} ms were left."
