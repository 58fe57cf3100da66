"""Failures say whose fault they were and whether the request left, so no layer has to guess."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakSet

from gateway.core.outcome import Outcome
from gateway.core.trace import Output, Trace

if TYPE_CHECKING:
    from gateway.core.reply import Reply

_alive: WeakSet[Failure] = WeakSet()


def forget_tracebacks() -> None:
    """Nobody reads a Failure's. But it points at frames that point back, which would keep all of its call."""
    for failure in list(_alive):
        failure.__traceback__ = failure.__context__ = failure.__cause__ = None


class Fault(StrEnum):
    CALLER = "caller"
    UPSTREAM = "upstream"
    GATEWAY = "gateway"


class Failure(Exception):
    outcome: ClassVar[Outcome]

    def __init__(self, status: int, code: str, cause: str, fault: Fault, *, sent: bool) -> None:
        super().__init__(cause)
        self.status = status
        self.code = code  # stable: callers and log readers may match on it
        self.cause = cause
        self.fault = fault
        self.sent = sent
        self.answer: Reply | None = None  # the upstream's own error, which the caller prefers to ours
        self.output: Output | None = None
        _alive.add(self)

    def secondhand(self) -> Failure:
        """A copy for another call that shared the request, so that the upstream is blamed only once."""
        copy = Exception.__new__(type(self), *self.args)
        copy.__dict__ |= self.__dict__ | {"fault": Fault.GATEWAY}
        _alive.add(copy)
        return copy

    def describe(self, trace: Trace, now: float) -> str:
        """The message for the caller, with the stage and the numbers."""
        if not trace.stage:
            return self.cause
        message = f"Stage {trace.pipeline}/{trace.stage}: {self.cause}"
        if self.outcome is Outcome.REJECTED:
            return message
        message += f" It used {(now - trace.started_at) * 1000:.0f} ms"
        if trace.is_side_call:
            return f"{message} of the {trace.allowance_s * 1000:.0f} ms that limits.side_call_ms allows."
        message += (
            f" of an allowance of {trace.allowance_s * 1000:.0f} ms, and arrived with "
            f"{trace.remaining_s * 1000:.0f} ms of the pipeline's {trace.budget_s * 1000:.0f} ms left."
        )
        return f"{message} {trace.advice}" if trace.advice and self.outcome is Outcome.TIMEOUT else message


class TimedOut(Failure):
    outcome = Outcome.TIMEOUT

    def __init__(self, code: str, cause: str, fault: Fault = Fault.UPSTREAM, *, sent: bool = True) -> None:
        super().__init__(504, code, cause, fault, sent=sent)


class UpstreamFailed(Failure):
    outcome = Outcome.ERROR

    def __init__(self, code: str, cause: str, *, sent: bool = True, answer: Reply | None = None) -> None:
        super().__init__(answer.status if answer else 502, code, cause, Fault.UPSTREAM, sent=sent)
        self.answer = answer


class Unexplained(UpstreamFailed):
    """A failure under a 200 that does not show its cause. The request may be at fault, or an edit of it."""


class Shed(Failure):
    outcome = Outcome.SHED

    def __init__(self, code: str, cause: str, retry_after_s: float | None, *, sent: bool = False) -> None:
        super().__init__(503, code, cause, Fault.GATEWAY, sent=sent)
        self.retry_after_s = retry_after_s  # None if the upstream has done the work, which may have been a write


class Rejected(Failure):
    outcome = Outcome.REJECTED

    def __init__(self, status: int, code: str, cause: str) -> None:
        super().__init__(status, code, cause, Fault.CALLER, sent=False)


def too_large(limit_bytes: float, *, when_decompressed: bool = False) -> Rejected:
    body = "The request's body, decompressed," if when_decompressed else "The request's body"
    cause = f"{body} is larger than {limit_bytes / (1 << 20):g} MB, the plan's limits.max_body_mb."
    return Rejected(413, "body_too_large", cause)


def upload_stalled(received_bytes: int) -> TimedOut:
    return TimedOut("upload_stalled", f"The request's body stalled after {received_bytes} bytes.", Fault.CALLER)


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Failure):
        return error.outcome
    return Outcome.ERROR if isinstance(error, Exception) else Outcome.CANCELLED


class InternalError(Failure):
    outcome = Outcome.ERROR

    def __init__(self) -> None:
        cause = "The gateway itself failed; its standard error has the traceback."
        super().__init__(502, "internal_error", cause, Fault.GATEWAY, sent=True)
