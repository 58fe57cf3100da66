"""Triton Inference Server: KServe v2 over HTTP, and the generate extension."""

import re
from urllib.parse import quote

from gateway.core.bodies.body import Body, Unparsed, dump
from gateway.core.bodies.chunks import Data
from gateway.core.call import Call, Traits
from gateway.core.http import headers as h
from gateway.core.priority import Priority
from gateway.core.reply import Reply, json_reply
from gateway.protocols.generation.request import Generation
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol, Role
from gateway.protocols.notes import SKIPPED, STATIC
from gateway.protocols.triton.batching import Inference
from gateway.protocols.triton.generate import Generate
from gateway.protocols.triton.tensors import json_part, unpack
from gateway.protocols.unedited import pass_unedited

_MODEL = r"/v2/models/(?P<model>[^/]+)(/versions/[^/]+)?"
_MODEL_PREFIX = re.compile(rf"{_MODEL}(?=/|$)")
_INFERENCE = re.compile(rf"{_MODEL}/(?P<verb>infer|generate|generate_stream)")
_STATUS = re.compile(rf"/|/v2|/v2/health/\w+|{_MODEL}(/(ready|config|stats))?")
_SEQUENCE_ID = re.compile(rb'"sequence_id"\s*:\s*(\d{1,20}|"[^"]{0,256}")')


class Triton(HttpProtocol):
    identity_path = health_path = "/v2/health/ready"
    has_sequences = reads_requests = True

    def role(self, method: str, route: str) -> Role:
        if _INFERENCE.fullmatch(route):
            return Role.STAGE if method == "POST" else Role.SIDE
        # The index is the repository's only read, and tritonclient's way to list models.
        if (method in SAFE_METHODS and _STATUS.fullmatch(route)) or route == "/v2/repository/index":
            return Role.SIDE
        return Role.OPERATOR

    def wants_whole_body(self, call: Call) -> bool:
        return True

    def json_part(self, headers: h.Headers, content: Data) -> Data:
        return json_part(headers, content)

    def is_repeatable(self, call: Call) -> bool:
        if not _INFERENCE.fullmatch(call.route):
            return super().is_repeatable(call)
        settings = b"" if call.body is None else _settings(call.headers, call.body)
        # Of several inputs that were too large to parse, one might name a region.
        inputs = (call.document or {}).get("inputs")
        is_all_known = bool(settings) and not (isinstance(inputs, Unparsed) and inputs.items > 1)
        return is_all_known and b"shared_memory_region" not in settings and call.sequence is None

    def always_answers(self, call: Call) -> bool:
        return True

    def sequence(self, headers: h.Headers, body: Body) -> bytes | None:
        found = _SEQUENCE_ID.search(_settings(headers, body))  # quicker than parsing its tensors
        return found[1] if found and found[1] not in (b"0", b'""') else None

    def with_model(self, call: Call, model: str) -> Call | None:
        named = _MODEL_PREFIX.match(call.route)
        if named is None or call.route == "/v2/models/stats":
            return None
        # A version belongs to the model that was replaced, so it goes too.
        route = f"/v2/models/{model}{call.route[named.end() :]}"
        return call._replace(path=quote(route), route=route)

    def finishes_abandoned(self, call: Call) -> bool:
        return not call.route.endswith("/generate_stream")  # it notices a closed connection only when it writes

    def forwarded(self, call: Call, priority: Priority | None, left_s: float | None) -> Call:
        if call.body is None or not call.route.endswith("/infer"):  # on the generate routes they mean nothing
            return call
        frame = unpack(call.headers, call.body)
        if frame is None or not isinstance(parameters := frame.head.get("parameters", {}), dict):
            return pass_unedited(call, json_part(call.headers, call.body.content), guards_priority=priority is not None)
        ours = {} if priority is None else {"priority": priority + 1}
        if left_s is not None and call.sequence is None:  # a timeout would end the whole sequence
            own_us, left_us = parameters.get("timeout"), max(int(left_s * 1e6), 1)
            ours["timeout"] = own_us if type(own_us) is int and 0 < own_us < left_us else left_us
        headers, raw = frame._replace(head=frame.head | {"parameters": parameters | ours}).packed(call.headers)
        return call._replace(headers=headers, body=Body(raw))

    def batchable(self, call: Call) -> Inference | None:
        return Inference.of(call) if call.route.endswith("/infer") else None

    def model(self, call: Call) -> str | None:
        named = _MODEL_PREFIX.match(call.route)
        return None if named is None else named["model"][:200]

    def operation_name(self, call: Call) -> str | None:
        return None if self.generation(call) is None else "text_completion"

    def generation(self, call: Call) -> Generation | None:
        found = _INFERENCE.fullmatch(call.route)
        return Generate(call, found["model"]) if found and found["verb"] != "infer" and call.method == "POST" else None

    def neutral_answer(self, call: Call, traits: Traits) -> Reply | None:
        generation = self.generation(call)
        return generation.reply_saying("", SKIPPED) if generation else None

    def text_answer(self, call: Call, text: str) -> Reply | None:
        generation = self.generation(call)
        return generation.reply_saying(text, STATIC) if generation else None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        # tritonclient raises TypeError while printing anything but a string here.
        return json_reply({"error": message}, status)


def _settings(headers: h.Headers, body: Body) -> bytes:
    """A request's JSON; of a large one, all but its bulk. Empty if it cannot be read."""
    if isinstance(text := json_part(headers, body.content), bytes):
        return text
    if body.document is None:
        return b""
    return dump({key: value for key, value in body.document.items() if not isinstance(value, Unparsed)})
