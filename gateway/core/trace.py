"""What happened to one call. Layers write here; telemetry turns it into metrics and one log line."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.outcome import Outcome


class Decision(NamedTuple):
    action: str  # a fixed word, safe as a metric label
    reason: str  # never holds a prompt, an answer or a credential


@dataclass(slots=True)
class Attempt:
    upstream: str
    replica: str
    started_at: float
    ended_at: float | None = None
    status: int | None = None
    error: str | None = None

    def duration_s(self, now: float) -> float:
        return (now if self.ended_at is None else self.ended_at) - self.started_at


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
    budget_s: float = 0.0  # the pipeline's
    remaining_s: float = 0.0  # on arrival
    allowance_s: float = 0.0
    until_first_token: bool = False

    request_bytes: int = 0
    attempts: list[Attempt] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    first_token_at: float | None = None
    tokens: int | None = None
    token_cap: int | None = None
    s_per_token: float | None = None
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

    def finish(self, outcome: Outcome, now: float) -> None:
        self.outcome, self.ended_at = outcome, now
        while self.on_finish:
            self.on_finish.pop()()

    @property
    def is_timed(self) -> bool:
        """Whether it counts as its stage's latency."""
        return bool(self.stage) and not self.is_side_call and self.outcome is not Outcome.REJECTED

    @property
    def elapsed_s(self) -> float:
        """The time that a finished call is charged: with `until: first_token`, only that wait."""
        assert self.ended_at is not None
        if self.until_first_token and self.first_token_at is not None:
            return self.first_token_at - self.started_at
        return self.ended_at - self.started_at
