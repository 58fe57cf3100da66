"""A request on its way down a stack, and the one shape that every layer has."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.core import headers as h
from gateway.core.body import Body, Document, dump
from gateway.core.reply import Reply
from gateway.core.trace import Trace
from gateway.core.upload import Upload

LEAST_USEFUL_S = 0.001  # with less, the upstream would be told that it has 0 ms, so it is not called


@dataclass(slots=True, eq=False)
class Replica:
    upstream: str
    url: str
    in_flight: int = 0


class Call(NamedTuple):
    """Immutable, so that two attempts at one call cannot disturb each other."""

    method: str
    path: str  # after the stage's prefix, exactly as it was sent
    route: str  # the same as a server would read it: decoded, with no empty segments
    query: str
    headers: h.Headers
    upload: Upload
    trace: Trace
    body: Body | None = None  # None if it flows through `upload` instead
    outline: Document | None = None  # of a generation request too large to parse; never to be sent
    deadline_at: float = math.inf
    repeatable: bool = False
    replica: Replica | None = None
    url: str = ""
    reads_tokens: bool = False  # a layer above will read the reply's events and report progress
    hides_first_token: bool = False  # the answer may be silent until it is whole

    @property
    def document(self) -> Document | None:
        return None if self.body is None else self.body.document

    def with_body(self, body: Body) -> "Call":
        return self._replace(body=body, headers=h.without(self.headers, h.BODY_FINGERPRINTS))

    def with_document(self, document: Document) -> "Call":
        return self.with_body(Body(dump(document), document))


Service = Callable[[Call], Awaitable[Reply]]
