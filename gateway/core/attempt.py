"""One try of a call on one replica."""

import math
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Literal, NamedTuple

BranchRole = Literal["first", "hedge", "retry", "fallback"]

_FULL_KV_CACHE = 0.95  # chosen: a usual prompt no longer fits


class Pems(NamedTuple):
    """The contents of a plan's `tls` files, for gRPC, which cannot use an SSLContext."""

    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None


@dataclass(slots=True, eq=False)
class Traits:
    """Where an upstream's server software departs from its kind, as its answers have shown. Its replicas share it."""

    ignored_limits: frozenset[str] = frozenset()  # the token limits that it does not read
    ignores_tool_choice: bool = False
    ranks_in_bare_list: bool = False


class ServerLoad(NamedTuple):
    """What a server's own gauges said. They count every caller's requests."""

    waiting: float
    running: float
    kv_cache: float  # the share in use
    others: float  # the requests that were not this gateway's
    fresh_until: float

    @property
    def queued(self) -> float:
        """The requests that a new one would wait for. With a full KV cache, at least one must end first."""
        return max(self.waiting, self.kv_cache >= _FULL_KV_CACHE and self.running > 0)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Replica:
    upstream: str
    url: str
    host: str | None = None  # with its port: the name under which it was found, if its URL has only an address
    traits: Traits = field(default_factory=Traits)
    grpc_url: str = ""  # its address for gRPC calls, if it gets any
    answered_at: float = -math.inf  # when a call last got an answer or a token, unless one has failed since
    in_flight: int = 0  # callers' requests, and not the gateway's own checks and readings
    load: int = 0  # those of them that are a stage's work: a side call slows no answer
    reported: ServerLoad | None = None

    def server_load(self, now: float) -> ServerLoad | None:
        return self.reported if self.reported is not None and now < self.reported.fresh_until else None


@dataclass(slots=True, eq=False)
class AttemptRecord:
    """One request that was sent, as the log lists it."""

    upstream: str
    replica: str
    role: BranchRole
    started_at: float
    ended_at: float | None = None
    status: int | None = None
    error: str | None = None

    def duration_s(self, now: float) -> float:
        return (now if self.ended_at is None else self.ended_at) - self.started_at


@dataclass(slots=True, eq=False)
class Output:
    """What one attempt has produced, as plain figures. Attempts may race, and the trace takes the winner's."""

    record: AttemptRecord | None = None  # the latest, if an edit was refused and the request sent again
    first_token_at: float | None = None  # or the first byte of another stream
    is_thinking: bool = False  # it has begun, but only with reasoning
    has_tokens: bool = False  # they are seen one by one
    is_whole_text: bool = False  # generated, but seen only when whole, so its time mostly measures its length
    longest_gap_s: float = 0.0
    tokens: int | None = None
    text_tokens: int | None = None  # those of them that are the answer's text, and not reasoning
    is_finished: bool = False  # the model ended it by itself
    note: dict[str, object] = field(default_factory=dict)  # what the gateway has done to it, for `x_budget`
    prompt_tokens: int | None = None  # the server's own count
    token_limit: int | None = None  # the request's own
    token_cap: int | None = None
    s_per_token: float | None = None
    has_callers_key: bool = False  # it was asked for with the caller's own credentials, and none of the plan's
    is_storable: bool = True  # false if another try might well give a better answer


@dataclass(slots=True, eq=False)
class Attempt:
    replica: Replica
    url: str = ""
    tls: SSLContext | None = None  # None for the system's authorities
    output: Output = field(default_factory=Output)
    pems: Pems | None = None  # in place of `tls`, for gRPC
    has_second_best: bool = False  # it is being asked again, and its first answer stands if that fails
    reads_tokens: bool = False  # if the reply is a token stream, a layer above will decode it and report progress
