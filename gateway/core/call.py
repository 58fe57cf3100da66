"""A request on its way down a stack, and the one shape that every layer has."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import NamedTuple

from gateway.core.bodies.body import Body, Document, dump_request
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.upload import Upload
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.core.trace import Output, Trace, nothing
from gateway.forecast.loop_lag import LoopLag
from gateway.runs.pauses import Pauses

LEAST_USEFUL_S = 0.001  # with less, the upstream would be told that it has 0 ms, so it is not called

_OF_THE_OLD_BODY = frozenset({*h.BODY_FINGERPRINTS, h.CONTENT_ENCODING})


@dataclass(slots=True, eq=False)
class Traits:
    """Where an upstream's server software departs from its kind, as its answers have shown. Its replicas share it."""

    ignored_limits: frozenset[str] = frozenset()  # the token limits that it does not read
    ignores_tool_choice: bool = False
    ranks_in_bare_list: bool = False


@dataclass(slots=True, eq=False, weakref_slot=True)
class Replica:
    upstream: str
    url: str
    host: str | None = None  # with its port: the name under which it was found, if its URL has only an address
    traits: Traits = field(default_factory=Traits)
    answered_at: float = -math.inf  # when a call last got an answer or a token, unless one has failed since
    in_flight: int = 0
    load: int = 0  # those of them that are a stage's work: a health check slows no answer


@dataclass(slots=True, eq=False)
class Branch:
    """One branch of a call that may be racing others."""

    role: str = "first"
    # At its first token, which may come long before its reply: with False if that is only reasoning, and then again.
    on_begin: Callable[[bool], None] = nothing
    on_relapse: Callable[[], None] = nothing  # what had begun has broken, and is being tried again
    was_overtaken: bool = False  # set just before it is cancelled, which otherwise looks like the caller leaving

    def as_role(self, role: str) -> "Branch":
        return Branch(role, self.on_begin, self.on_relapse)


class Call(NamedTuple):
    """Immutable, so that two attempts at one call cannot disturb each other."""

    method: str
    path: str  # after the stage's prefix, exactly as it was sent
    route: str  # the same as a server would read it: decoded, with no empty segments
    query: str
    headers: h.Headers
    upload: Upload
    trace: Trace
    prefix: str = ""  # the stage's; empty on a stage's own port
    key_digest: bytes = b""  # of the caller's X-Gateway-Key, which is no longer among the headers
    body: Body | None = None  # None if it flows through `upload` instead
    buffer_usage: BufferUsage = BufferUsage()  # for its answers; the default counts nothing
    loop_lag: LoopLag = LoopLag()
    deadline_at: float = math.inf
    pauses: Pauses | None = None  # of an entry call's run: they move its deadline
    first_due_at: float = math.inf  # of a batch: the deadline of its most urgent member
    told_early_s: float = 0.0  # the upstream is told a deadline that is this much sooner
    saves_cpu: bool = False  # the gateway was behind when it came, and gives up its optional work
    was_queued: bool = False
    repeatable: bool = False
    sequence: bytes | None = None  # calls with the same one share state on a server
    stored_id: str | None = None  # of what it needs from the one server that has stored it
    cache_key: bytes | None = None
    may_divert: bool = False  # a fallback chain stands ready, so a slow upstream may be passed over
    branch: Branch = Branch()  # the default is shared, and only a race writes to its own
    offer_cut: Callable[[Callable[[], bool]], None] = nothing  # takes the means to end its answer early, validly
    output: Output | None = None
    replica: Replica | None = None
    url: str = ""
    tls: SSLContext | None = None  # None for the system's authorities
    reads_tokens: bool = False  # if the reply has events, a layer above will read them and report progress
    hides_first_token: bool = False  # the answer may be silent until it is whole

    @property
    def document(self) -> Document | None:
        return None if self.body is None else self.body.document

    def has_time(self, now: float) -> bool:
        return self.deadline_at - now >= LEAST_USEFUL_S

    def with_body(self, body: Body) -> "Call":
        return self._replace(body=body, headers=h.without(self.headers, _OF_THE_OLD_BODY))

    def with_document(self, document: Document) -> "Call":
        return self.with_body(Body(dump_request(document), document))


_POSITIONS = {name: position for position, name in enumerate(Call._fields)}


def _replaced(call: Call, **changes: object) -> Call:
    values: list[object] = list(call)
    for name in changes:
        values[_POSITIONS[name]] = changes[name]
    return tuple.__new__(Call, values)


# Most layers do this to each call, and the standard one goes through every field by name.
Call._replace = _replaced  # type: ignore[method-assign,assignment]

Service = Callable[[Call], Awaitable[Reply]]
