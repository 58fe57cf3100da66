"""What a caller asks for. It is never changed: an edit makes a new one, so two attempts cannot disturb each other."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.core.bodies.body import Body, Document, dump_request
from gateway.core.bodies.upload import Upload
from gateway.core.http import headers as h

_OF_THE_OLD_BODY = frozenset({*h.BODY_FINGERPRINTS, h.CONTENT_ENCODING})


@dataclass(slots=True, eq=False)
class Request:
    method: str
    path: str  # after the stage's prefix, exactly as it was sent
    route: str  # the same as a server would read it: decoded, with no empty segments
    query: str
    headers: h.Headers
    upload: Upload
    prefix: str = ""  # the stage's; empty on a stage's own port
    key_digest: bytes = b""  # of the caller's key to the gateway, which is no longer among the headers
    body: Body | None = None  # None if it flows through `upload` instead
    repeatable: bool = False  # an upstream may safely get it twice
    sequence: bytes | None = None  # requests with the same one share state on a server
    stored_id: str | None = None  # of what it needs from the one server that has stored it
    message_edits: tuple[Callable[[bytes], bytes], ...] = ()  # for each message of a gRPC request that flows
    # Its protocol parses it on first use and keeps the result here. `replace` does not copy it.
    operation: Any = field(default=None, init=False)

    @property
    def document(self) -> Document | None:
        return None if self.body is None else self.body.document

    def with_headers(self, headers: h.Headers) -> "Request":
        """Returns a copy with these headers. Most calls do this several times, and `replace` is four times slower."""
        edited = Request(self.method, self.path, self.route, self.query, headers, self.upload, self.prefix)
        edited.key_digest, edited.body = self.key_digest, self.body
        edited.repeatable, edited.sequence = self.repeatable, self.sequence
        edited.stored_id, edited.operation, edited.message_edits = self.stored_id, self.operation, self.message_edits
        return edited

    def with_body(self, body: Body) -> "Request":
        return replace(self, body=body, headers=h.without(self.headers, _OF_THE_OLD_BODY))

    def with_document(self, document: Document) -> "Request":
        return self.with_body(Body(dump_request(document), document))

    def asking_uncompressed(self) -> "Request":
        """Returns a copy that asks for an uncompressed answer, for a layer that has to read it."""
        return self.with_headers(h.replaced(self.headers, b"accept-encoding", b"identity"))
