"""Plain HTTP. It is also the base of the other protocols, so its methods are the whole interface."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from http.client import responses
from itertools import starmap
from urllib.parse import urlsplit

from gateway.core import Classification, Priority, Reply, Request, Trace, Traits, json_reply
from gateway.core.bodies.body import Body, Document, short_name
from gateway.core.bodies.chunks import Data
from gateway.core.http import headers as h
from gateway.protocols import paths
from gateway.protocols.batchable import Batchable
from gateway.protocols.budget_field import SKIPPED, STATIC
from gateway.protocols.framing import SSE, Framing
from gateway.protocols.generation.request import Generation
from gateway.protocols.http import forms, paging
from gateway.protocols.http.shard_merge import Fields, Listed
from gateway.protocols.shard_search import Search

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})

_VERSION_SUFFIX = re.compile(r"//.+(/v\d+)$")
_VERSION = re.compile(r"/v\d+$")
_PARSE_ERROR = re.compile(rb"json\.exception\.parse_error|failed to parse the request JSON")  # llama-server, Triton


class Role(Enum):
    STAGE = auto()  # the stage's work, under its budget
    SIDE = auto()  # passed through, and no part of the stage's latency
    DESTRUCTIVE = auto()  # a side call that deletes data wholesale, for which the plan's key is not lent
    OPERATOR = auto()  # may change or expose the server itself


class HttpProtocol:
    identity_path = "/"  # its answer shows that the server is of this kind
    health_path: str | None = None
    traits_path: str | None = None  # its answer shows which server software it is
    has_sequences = False
    generates = False  # some of its routes generate text
    loads_on_first_use = False  # a server of this kind may load a model when a request names it
    checks_origin = False  # a server of this kind may refuse a page that the plan's `cors` allows
    reads_requests = False  # whatever their size or compression, since it may edit them

    def role(self, method: str, route: str) -> Role:
        return Role.STAGE

    def is_listed(self, method: str, route: str, patterns: Sequence[str]) -> bool:
        """Whether one of the plan's patterns names the call."""
        return paths.matches(method, route, patterns)

    def is_unary(self, route: str) -> bool:
        """Whether a gRPC method is known to take one message and give one."""
        return False

    def is_session(self, route: str) -> bool:
        """Whether a gRPC method is a long-lived stream that carries many requests."""
        return False

    def read_message(self, request: Request) -> None:
        """Note on a new gRPC request, from its one message, whether it is repeatable and of which sequence it is."""

    def locate(self, base_url: str, path: str) -> str:
        """Return the upstream's URL for `path`. A version that both of them name is not doubled."""
        version = _VERSION_SUFFIX.search(base_url)
        if version and f"{path}/".startswith(f"{version[1]}/"):
            return base_url.removesuffix(version[1]) + path
        return base_url + path

    def path_below(self, base_url: str, own_path: str) -> str | None:
        """Invert `locate` for a path on the upstream, or return None if no call can reach that path."""
        base = urlsplit(base_url)
        for root in (_VERSION.sub("", base.path), base.path):
            path = own_path.removeprefix(root)
            if path[:1] == "/" and self.locate(base_url, path) == f"{base.scheme}://{base.netloc}{own_path}":
                return "/" + path.lstrip("/\\")  # after two slashes, a browser would read a host
        return None

    def wants_whole_body(self, request: Request) -> bool:
        """Whether to wait for the end of a chunked upload, rather than pass it on as it arrives."""
        return h.media_type(request.headers).endswith(b"json")

    def json_part(self, headers: h.Headers, content: Data) -> Data:
        """Return the part of a request's body that is JSON."""
        return content

    def is_repeatable(self, request: Request) -> bool:
        """Whether the upstream may safely receive the call twice."""
        return request.method in SAFE_METHODS

    def always_answers(self, request: Request) -> bool:
        """Whether a 200 must have a result for its body, so that an error there, or nothing, is a failure."""
        return False

    def shows_no_text(self, request: Request) -> bool:
        """Whether its answer is known to hold nothing that a model has written, so that it needs no guard."""
        return request.method in ("HEAD", "OPTIONS")

    def learn(self, traits: Traits, request: Request, body: bytes) -> None:
        """Update what is known of the server's software from the whole body of a 200."""

    def is_cacheable(self, request: Request) -> bool:
        """Whether a repeatable call would get the same answer again."""
        return True

    def sequence(self, headers: h.Headers, body: Body) -> bytes | None:
        """Return the call's sequence id, if it has one. Calls with the same one share state on a server."""
        return None

    def stored_id(self, request: Request, *, is_side_call: bool) -> str | None:
        """Return the id of any stored object that the call needs, which only one server has."""
        return None

    def stored_as(self, request: Request, answer: bytes) -> str | None:
        """Return the id under which a server has stored its answer, from as much of that as has come."""
        return None

    def with_model(self, request: Request, model: str) -> Request | None:
        """Return the request for another model, or None if it names no model that can be replaced."""
        if request.body is not None and forms.is_form(request.headers):
            form = forms.with_model(request.body.content, model)
            return None if form is None else request.with_body(Body(form))
        document = request.document
        return request.with_document(document | {"model": model}) if document and "model" in document else None

    def finishes_abandoned(self, request: Request) -> bool:
        """Whether the server goes on with the work after its connection has closed."""
        return False

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        """Write the priority and the time left, where given, into the server's own fields for them."""
        return request

    def batchable(self, request: Request) -> Batchable | None:
        return None

    def search(self, request: Request, fields: Fields, ascending: bool | None) -> Search:
        """Prepare a search over shards. Raises Rejected unless their answers can be merged correctly."""
        return Listed(request, fields, ascending=bool(ascending))

    def description(self, request: Request) -> Search | None:
        """Prepare a side call whose counts add up over shards, or return None for any other."""
        return None

    def model(self, request: Request) -> str | None:
        is_form = request.body is not None and forms.is_form(request.headers)
        name = (
            forms.model_in(request.body.content) if request.body and is_form else (request.document or {}).get("model")
        )
        return short_name(name) if isinstance(name, str) else None

    def lists_models(self, request: Request) -> bool:
        return False

    def operation_name(self, request: Request) -> str | None:
        """Return the request's name in OpenTelemetry's GenAI conventions, if it has one."""
        return None

    def generation(self, request: Request) -> Generation | None:
        """Return the request as a text generation, parsed once, or None unless its route generates text."""
        if request.operation is None:
            request.operation = self._parse_generation(request) or False
        return request.operation or None

    def _parse_generation(self, request: Request) -> Generation | None:
        return None

    def classify(self, request: Request, reply: Reply) -> Classification:
        """Classify what a reply says about the upstream, once its body has been buffered."""
        if reply.status >= 500 and _is_broken_json(request, reply):  # llama-server and Triton answer that with a 500
            return Classification.CALLER_ERROR
        return Classification.of(reply.status)

    def framing(self, route: str) -> Framing:
        """Return the framing of the token stream on a route that generates text."""
        return SSE

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        """Return the empty answer that `skip` sends, or None if the client library could not read one."""
        if self.generates:
            return self._generated_reply(request, "", SKIPPED)
        # To a write, 204 would mean success, and to a reader of pages the end.
        is_a_page = any(starmap(paging.asks_for_later_page, paging.parameters_of(request).items()))
        return None if is_a_page or request.method in ("PUT", "PATCH", "DELETE") else Reply(204, [])

    def text_answer(self, request: Request, text: str) -> Reply | None:
        if self.generates:
            return self._generated_reply(request, text, STATIC)
        return Reply(200, [(h.CONTENT_TYPE, b"text/plain; charset=utf-8")], text.encode())

    def json_answer(self, request: Request, document: Document) -> Reply | None:
        """Return the plan's static JSON as an answer, or None if this protocol cannot carry it."""
        generation = self.generation(request)
        return json_reply(document) if generation is None else generation.reply_with(document)

    def _generated_reply(self, request: Request, text: str, note: Document) -> Reply | None:
        generation = self.generation(request)
        return generation.reply_with(generation.compose(text) | note) if generation else None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        """Return an error in the format that this protocol's client library reads; here, RFC 9457."""
        problem = {"title": responses.get(status, "Error"), "status": status, "detail": message, "code": code}
        return json_reply({"type": "about:blank", **problem}, status, b"application/problem+json")


def _is_broken_json(request: Request, reply: Reply) -> bool:
    if request.body is None or not h.media_type(request.headers).endswith(b"json"):
        return False
    if isinstance(request.body.content, bytes):
        return request.body.is_malformed
    return _PARSE_ERROR.search(reply.body, 0, 4096) is not None  # it is too large to check, so the server must say
