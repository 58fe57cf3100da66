"""What layers know about a call, and may decide by. Each field has one writer, named above it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto

from gateway.core.attempt import AttemptRecord
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.http import headers as h
from gateway.core.priority import Priority
from gateway.core.tenant import NOBODY, Tenant

ENTRY = "entry"  # in place of a stage's name: the application's own endpoint
MIN_USEFUL_S = 0.001  # with less, the upstream would be told that it has 0 ms, so it is not called


class WireProtocol(StrEnum):
    """How a call reached the gateway, and so how it reaches its upstream."""

    HTTP = auto()
    GRPC = auto()
    WEBSOCKET = auto()


@dataclass(slots=True, eq=False)
class Context:
    # The listener
    started_at: float
    started_unix: float
    buffer_usage: BufferUsage = field(default_factory=BufferUsage)  # of its answers
    pipeline: str = ""
    stage: str = ""
    observed: bool = False
    budget_s: float = 0.0  # the pipeline's
    wire: WireProtocol = WireProtocol.HTTP
    tenant: Tenant = NOBODY  # one that is only the pipeline gives way to its run's, in `budget`
    caller_leaves_at: float = math.inf  # by its grpc-timeout
    # call_stage, in place of the listener
    check_of: str | None = None  # the stage whose guard has made this call
    is_charged: bool = True  # to its run. A check after the first text is not, with `until: first_token`.
    # dispatch
    is_side_call: bool = False
    is_session: bool = False  # a WebSocket or Triton's two-way stream, whose allowance covers only its opening
    is_unary: bool = False  # its gRPC method is known to take one message and give one
    # budget; entry for an entry call, and dispatch for a side call
    budget_id: str = ""  # names its run
    progress: int = 0  # calls of its run that came before it
    remaining_s: float = 0.0  # of its run, on arrival
    allowance_s: float = 0.0
    uncut_allowance_s: float = 0.0  # in its place, if the body shows that a generation cannot be shortened
    deadline_at: float = math.inf
    until_first_token: bool = False  # the allowance covers only that wait
    told_early_s: float = 0.0  # the upstream is told a deadline that is this much sooner
    paused_between: Callable[[float, float], float] | None = None  # its run's pauses, which move an entry's deadline
    saves_cpu: bool = False  # the gateway was behind when it came, and gives up its optional work
    # admit_runs
    priority: Priority = Priority.NORMAL
    # guard
    is_guarded: bool = False  # its last check may go on after its allowance
    look_ahead: Callable[[object, bytes], None] | None = None  # takes a writer and its event, until there is a reply
    # cache
    cache_key: bytes | None = None
    # last_call
    is_last_call: bool = False  # the model has been told to call no more tools
    # batch, in its own copy
    first_due_at: float = math.inf  # the deadline of the batch's most urgent member
    # continuation, in its own copy
    continued_from: float | None = None  # the time of the first token of the answer that this request goes on with
    # divert
    diverted_from: str | None = None  # the upstream that would not have finished
    # cap
    is_assembled: bool = False  # the caller sees nothing until the end, although the upstream streams
    # buffer_response
    attempts: list[AttemptRecord] = field(default_factory=list)

    @property
    def is_charged_to_first_token(self) -> bool:
        return self.is_session or self.stops_run_clock

    @property
    def stops_run_clock(self) -> bool:
        """Whether its run's clock stands still from its first token to its end."""
        return self.until_first_token and not self.is_assembled

    def time_left_header(self, now: float) -> dict[bytes, bytes]:
        """What an upstream is told of its time, if it has a limit."""
        left_s = self.deadline_at - self.told_early_s - now
        return {h.REMAINING: b"%d" % max(left_s * 1000, 0)} if left_s < math.inf else {}

    def has_time(self, now: float) -> bool:
        return self.deadline_at - now >= MIN_USEFUL_S
