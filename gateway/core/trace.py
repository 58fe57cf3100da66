"""What happened to one call. Layers only write here; telemetry turns it into metrics and one log line."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gateway.core.attempt import Output
from gateway.core.context import ENTRY, Context
from gateway.core.failures import Failure
from gateway.core.grpc import Code
from gateway.core.outcome import Outcome
from gateway.core.priority import Priority

# Users see these words in the log, in X-Budget-Decisions and as a metric's label. docs/telemetry.md explains them.
# fmt: off
Action = Literal[
    "id_expired", "lag_allowed", "own_lag", "would", "would_cap", "elsewhere", "unread", "not_forwarded", "resend",
    "model", "model_kept", "keep_loaded", "warm_prefix", "sequence_moved", "failover", "eject", "one_shard",
    "shard_missing", "queued", "shed", "preempt", "preempted", "refuse_run", "saturated", "save_cpu",
    "retry", "no_retry", "hedge", "no_hedge", "hedge_won", "fallback", "pass_over", "insist", "no_fallback",
    "breaker_open", "breaker_probe", "breaker_opened", "breaker_closed", "cache", "static", "skip",
    "cache_hit", "coalesce", "batch", "unbatch", "cap", "uncap", "unstream", "restore", "cut", "last_call",
    "drop_tools", "ending", "divert", "limit_thinking", "brief", "continue", "no_continue", "run_on", "filter",
]
# fmt: on
GuardVerdict = Literal["passed", "objected", "none"]


class Decision(NamedTuple):
    action: Action
    reason: str  # never holds a prompt, an answer or a credential


@dataclass(slots=True, eq=False)
class GuardRecord:
    verdicts: Counter[GuardVerdict] = field(default_factory=Counter)
    took_over_at: float | None = None  # from when the caller waited only for checks
    first_text_at: float | None = None  # when the first text had passed


@dataclass(slots=True, eq=False)
class Trace:
    context: Context
    owner: str | None = None
    trace_id: str | None = None  # OpenTelemetry's, if this call's spans are kept

    linked: bool = False
    is_correlated: bool = False  # its id may name other runs before and after
    is_from_peer: bool = False  # another gateway had the call, and has told of it
    run_started_at: float | None = None  # tells apart the runs of an id that is used again
    paused_s: float = 0.0  # for which its run's clock had stood still when it came
    usable_s: float | None = None  # the time that counts as a budget use of 100%
    stage_budget_s: float | None = None  # the one in force, of a stage that borrows
    advice: Callable[[], str] | None = None  # for the caller, and written only if the call times out
    asked_priority: Priority | None = None
    is_ranked: bool = False  # its pipeline has something that acts on priorities

    request_bytes: int = 0
    read_at: float | None = None  # from when nothing of the request was awaited any more
    met_limit: bool = False  # it waited for a slot, or was shed
    left_queue_at: float | None = None  # without a slot
    batch_size: int | None = None
    decisions: list[Decision] = field(default_factory=list)
    output: Output = field(default_factory=Output)
    guard: GuardRecord | None = None
    shortened: bool = False
    apologised: bool = False  # a fixed text stood in for the answer
    cuttable_at: float = math.inf  # observe mode: from when enforcing could have ended the answer validly
    would: Outcome | None = None  # observe mode: the outcome that enforcing would have given

    ended_at: float | None = None
    elapsed_s: float = 0.0  # what it is charged: with `until: first_token` only that wait, and no pause of its run
    outcome: Outcome = Outcome.CANCELLED
    status: int = 499  # nginx's code for a caller that left before any reply
    grpc_status: Code | None = None
    error: str | None = None
    _listeners: list[Callable[["Trace"], None]] = field(default_factory=list)

    def decide(self, action: Action, reason: str, *, once: bool = False) -> None:
        if not (once and any(decision.action == action for decision in self.decisions)):
            self.decisions.append(Decision(action, reason))

    def on_finish(self, listener: Callable[["Trace"], None]) -> None:
        """`listener` gets the finished record, at once if the call has ended. The latest listener is first."""
        self._listeners.append(listener) if self.ended_at is None else listener(self)

    def finish(self, outcome: Outcome, now: float) -> None:
        self.outcome, self.ended_at = outcome, now
        own_until = (self.context.is_charged_to_first_token and self.first_token_at) or now
        charged_until = (self.guard and self.guard.took_over_at) or own_until
        self.elapsed_s = charged_until - self.context.started_at
        while self._listeners:
            self._listeners.pop()(self)

    def describe(self, failure: Failure, now: float) -> str:
        """The caller's message about a failure, with the stage and the numbers."""
        context = self.context
        if not context.stage:
            return failure.cause
        message = f"Stage {context.pipeline}/{context.stage}: {failure.cause}"
        if failure.outcome is Outcome.REJECTED:
            return message
        if context.is_session and self.first_token_at is not None:
            return f"{message} It had been open for {(now - self.first_token_at) * 1000:.0f} ms."
        message += f" It used {(now - context.started_at) * 1000:.0f} ms"
        if context.is_side_call:
            return f"{message} of the {context.allowance_s * 1000:.0f} ms that limits.side_call_ms allows."
        message += (
            f" of an allowance of {context.allowance_s * 1000:.0f} ms, and arrived with "
            f"{context.remaining_s * 1000:.0f} ms of the pipeline's {context.budget_s * 1000:.0f} ms left."
        )
        return f"{message} {self.advice()}" if self.advice and failure.outcome is Outcome.TIMEOUT else message

    @property
    def first_token_at(self) -> float | None:
        return self.output.first_token_at

    @property
    def first_shown_at(self) -> float | None:
        """When its caller got the first token, which a guard holds back."""
        return self.first_token_at if self.guard is None else self.guard.first_text_at

    @property
    def run_s(self) -> float:
        """What its run is charged."""
        return self.elapsed_s if self.context.is_charged else 0.0

    @property
    def queue_s(self) -> float | None:
        """How long a request that had been read waited to be sent or shed; None if it was neither."""
        until = self.context.attempts[0].started_at if self.context.attempts else self.left_queue_at
        return None if self.read_at is None or until is None else max(until - self.read_at, 0)

    @property
    def is_timed(self) -> bool:
        """Whether it counts as its stage's latency."""
        is_work = self.context.stage not in ("", ENTRY) and not self.context.is_side_call
        return is_work and self.outcome is not Outcome.REJECTED
