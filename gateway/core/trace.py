"""What happened to one call. Layers write here; telemetry turns it into metrics and one log line."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gateway.core.outcome import Outcome
from gateway.core.priority import Priority

ENTRY = "entry"  # in place of a stage's name: the application's own endpoint


class Decision(NamedTuple):
    action: str  # a fixed word, safe as a metric label
    reason: str  # never holds a prompt, an answer or a credential


@dataclass(slots=True)
class Attempt:
    upstream: str
    replica: str
    role: str  # first, hedge, retry or fallback
    started_at: float
    ended_at: float | None = None
    status: int | None = None
    error: str | None = None

    def duration_s(self, now: float) -> float:
        return (now if self.ended_at is None else self.ended_at) - self.started_at


def nothing(*_: object) -> None:
    pass


@dataclass(slots=True, eq=False)
class Output:
    """What one attempt has produced. Attempts may race, so each has its own and the trace takes the winner's."""

    on_begin: Callable[[bool], None] = nothing
    on_pace: Callable[[float], None] = nothing
    attempt: Attempt | None = None  # the latest, if an edit was refused and the request sent again
    first_token_at: float | None = None  # or the first byte of another stream
    is_thinking: bool = False  # it has begun, but only with reasoning
    has_tokens: bool = False  # they are seen one by one
    is_whole_text: bool = False  # generated, but seen only when whole, so its time mostly measures its length
    longest_gap_s: float = 0.0
    tokens: int | None = None
    prompt_tokens: int | None = None  # the server's own count
    token_limit: int | None = None  # the request's own
    token_cap: int | None = None
    s_per_token: float | None = None
    has_callers_key: bool = False  # it was asked for with the caller's own credentials, and none of the plan's
    refused_with: int | None = None  # the 4xx that an error inside its stream stands for
    is_storable: bool = True  # false if another try might well give a better answer
    whole: dict[str, Any] | None = None  # a finished stream in its unstreamed form, if the cache wants it

    def begin(self, now: float, *, is_answer: bool = True) -> None:
        if self.first_token_at is None or (self.is_thinking and is_answer):
            self.first_token_at, self.is_thinking = self.first_token_at or now, not is_answer
            self.on_begin(is_answer)


@dataclass(slots=True, eq=False)
class Trace:
    started_at: float
    started_unix: float
    pipeline: str = ""
    stage: str = ""
    owner: str | None = None
    is_side_call: bool = False
    observed: bool = False

    budget_id: str = ""
    linked: bool = False
    is_correlated: bool = False  # its id may name other runs before and after
    run_started_at: float | None = None  # tells apart the runs of an id that is used again
    paused_s: float = 0.0  # for which its run's clock had stood still when it came
    uncharged_s: float = 0.0  # of an entry call: the same, while it waited for its first byte
    advice: str = ""  # for the caller, should it time out
    trace_id: str | None = None  # OpenTelemetry's, if this call's spans are kept
    budget_s: float = 0.0  # the pipeline's
    remaining_s: float = 0.0  # on arrival
    allowance_s: float = 0.0
    until_first_token: bool = False
    priority: Priority = Priority.NORMAL
    is_ranked: bool = False  # its pipeline has something that acts on priorities
    asked_priority: Priority | None = None
    progress: int = 0  # calls of its run that came before it

    request_bytes: int = 0
    read_at: float | None = None  # from when nothing of the request was awaited any more
    left_queue_at: float | None = None  # without a slot
    batch_size: int | None = None
    attempts: list[Attempt] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    output: Output = field(default_factory=Output)
    shortened: bool = False
    apologised: bool = False  # a fixed text stood in for the answer
    cuttable_at: float = math.inf  # observe mode: from when enforcing could have ended the answer validly
    would: Outcome | None = None  # observe mode: the outcome that enforcing would have given

    ended_at: float | None = None
    outcome: Outcome = Outcome.CANCELLED
    status: int = 499  # nginx's code for a caller that left before any reply
    error: str | None = None
    on_finish: list[Callable[[], None]] = field(default_factory=list)

    def decide(self, action: str, reason: str) -> None:
        self.decisions.append(Decision(action, reason))

    def has_decided(self, *actions: str) -> bool:
        return any(decision.action in actions for decision in self.decisions)

    def finish(self, outcome: Outcome, now: float) -> None:
        self.outcome, self.ended_at = outcome, now
        # Runs keep finished traces. Through these they would keep each whole call, and lengthen every collection.
        if self.output.on_begin is not nothing or self.output.whole is not None:  # others may still share it
            self.output = replace(self.output, on_begin=nothing, on_pace=nothing, whole=None)
        while self.on_finish:
            self.on_finish.pop()()

    @property
    def first_token_at(self) -> float | None:
        return self.output.first_token_at

    @property
    def queue_s(self) -> float | None:
        """How long a request that had been read waited to be sent or shed; None if it was neither."""
        until = self.attempts[0].started_at if self.attempts else self.left_queue_at
        return None if self.read_at is None or until is None else max(until - self.read_at, 0)

    @property
    def is_timed(self) -> bool:
        """Whether it counts as its stage's latency."""
        return self.stage not in ("", ENTRY) and not self.is_side_call and self.outcome is not Outcome.REJECTED

    @property
    def elapsed_s(self) -> float:
        """The time that a finished call is charged: with `until: first_token`, only that wait."""
        assert self.ended_at is not None
        if self.until_first_token and self.first_token_at is not None:
            return self.first_token_at - self.started_at - self.uncharged_s
        return self.ended_at - self.started_at - self.uncharged_s
