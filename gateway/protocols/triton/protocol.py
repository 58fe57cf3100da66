"""Triton Inference Server: KServe v2 over HTTP, and the generate extension."""

import re
from dataclasses import replace
from urllib.parse import quote

from gateway.core import Priority, Reply, Request, Trace, json_reply
from gateway.core.bodies.body import Body, Unparsed, dump
from gateway.core.bodies.chunks import Data
from gateway.core.http import headers as h
from gateway.protocols.generation.request import Generation
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol, Role
from gateway.protocols.priority_check import pass_unedited
from gateway.protocols.triton.batching import Inference
from gateway.protocols.triton.generate import Generate
from gateway.protocols.triton.tensors import json_part, unpack

_MODEL = r"/v2/models/(?P<model>[^/]+)(/versions/[^/]+)?"
_MODEL_PREFIX = re.compile(rf"{_MODEL}(?=/|$)")
_INFERENCE = re.compile(rf"{_MODEL}/(?P<verb>infer|generate|generate_stream)")
_STATUS = re.compile(rf"/|/v2|/v2/health/\w+|{_MODEL}(/(ready|config|stats))?")
_SEQUENCE_ID = re.compile(rb'"sequence_id"\s*:\s*(\d{1,20}|"[^"]{0,256}")')


class Triton(HttpProtocol):
    identity_path = health_path = "/v2/health/ready"
    has_sequences = reads_requests = generates = True

    def role(self, method: str, route: str) -> Role:
        if _INFERENCE.fullmatch(route):
            return Role.STAGE if method == "POST" else Role.SIDE
        # The index is the repository's only read, and tritonclient's way to list models.
        if (method in SAFE_METHODS and _STATUS.fullmatch(route)) or route == "/v2/repository/index":
            return Role.SIDE
        return Role.OPERATOR

    def wants_whole_body(self, request: Request) -> bool:
        return True

    def json_part(self, headers: h.Headers, content: Data) -> Data:
        return json_part(headers, content)

    def is_repeatable(self, request: Request) -> bool:
        if not _INFERENCE.fullmatch(request.route):
            return super().is_repeatable(request)
        settings = b"" if request.body is None else _settings(request.headers, request.body)
        # Of several inputs that were too large to parse, one might name a region.
        inputs = (request.document or {}).get("inputs")
        is_all_known = bool(settings) and not (isinstance(inputs, Unparsed) and inputs.items > 1)
        return is_all_known and b"shared_memory_region" not in settings and request.sequence is None

    def always_answers(self, request: Request) -> bool:
        return True

    def shows_no_text(self, request: Request) -> bool:
        is_status = request.method == "GET" and _STATUS.fullmatch(request.route) is not None
        return super().shows_no_text(request) or is_status or request.route == "/v2/repository/index"

    def sequence(self, headers: h.Headers, body: Body) -> bytes | None:
        found = _SEQUENCE_ID.search(_settings(headers, body))  # quicker than parsing its tensors
        return found[1] if found and found[1] not in (b"0", b'""') else None

    def with_model(self, request: Request, model: str) -> Request | None:
        named = _MODEL_PREFIX.match(request.route)
        if named is None or request.route == "/v2/models/stats":
            return None
        # A version belongs to the model that was replaced, so it goes too.
        route = f"/v2/models/{model}{request.route[named.end() :]}"
        return replace(request, path=quote(route), route=route)

    def finishes_abandoned(self, request: Request) -> bool:
        return not request.route.endswith("/generate_stream")  # it notices a closed connection only when it writes

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        if request.body is None or not request.route.endswith("/infer"):  # on the generate routes they mean nothing
            return request
        frame = unpack(request.headers, request.body)
        if frame is None or not isinstance(parameters := frame.head.get("parameters", {}), dict):
            text = json_part(request.headers, request.body.content)
            return pass_unedited(request, text, trace, guards_priority=priority is not None)
        ours = {} if priority is None else {"priority": priority + 1}
        if left_s is not None and request.sequence is None:  # a timeout would end the whole sequence
            own_us, left_us = parameters.get("timeout"), max(int(left_s * 1e6), 1)
            ours["timeout"] = own_us if type(own_us) is int and 0 < own_us < left_us else left_us
        headers, raw = frame._replace(head=frame.head | {"parameters": parameters | ours}).packed(request.headers)
        return replace(request, headers=headers, body=Body(raw))

    def batchable(self, request: Request) -> Inference | None:
        return Inference.of(request) if request.route.endswith("/infer") else None

    def model(self, request: Request) -> str | None:
        named = _MODEL_PREFIX.match(request.route)
        return None if named is None else named["model"][:200]

    def operation_name(self, request: Request) -> str | None:
        return None if self.generation(request) is None else "text_completion"

    def _parse_generation(self, request: Request) -> Generation | None:
        found = _INFERENCE.fullmatch(request.route)
        if found is None or found["verb"] == "infer" or request.method != "POST":
            return None
        return Generate(request, found["model"])

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        # tritonclient raises TypeError while printing anything but a string here.
        return json_reply({"error": message}, status)


def _settings(headers: h.Headers, body: Body) -> bytes:
    """Return a request's JSON, without the bulk of a large one. The result is empty if it cannot be read."""
    if isinstance(text := json_part(headers, body.content), bytes):
        return text
    if body.document is None:
        return b""
    return dump({key: value for key, value in body.document.items() if not isinstance(value, Unparsed)})
