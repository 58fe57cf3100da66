"""Triton Inference Server: KServe v2 over HTTP, and the generate extension."""

import re
from urllib.parse import quote

from gateway.core import headers as h
from gateway.core.body import Document, parse
from gateway.core.call import Call
from gateway.core.reply import Reply, json_reply
from gateway.dialects.generation.request import Generation
from gateway.dialects.generation.triton import Generate
from gateway.dialects.http import SAFE_METHODS, Dialect, Role

_MODEL = r"/v2/models/(?P<model>[^/]+)(/versions/[^/]+)?"
_MODEL_PREFIX = re.compile(rf"{_MODEL}(?=/|$)")
_INFERENCE = re.compile(rf"{_MODEL}/(?P<verb>infer|generate|generate_stream)")
_STATUS = re.compile(rf"/|/v2|/v2/health/\w+|{_MODEL}(/(ready|config|stats))?")
_JSON_LENGTH = b"inference-header-content-length"


class Triton(Dialect):
    health_path = "/v2/health/ready"

    def role(self, method: str, route: str) -> Role:
        if _INFERENCE.fullmatch(route):
            return Role.STAGE if method == "POST" else Role.SIDE
        # The index is the repository's only read, and tritonclient's way to list models.
        if (method in SAFE_METHODS and _STATUS.fullmatch(route)) or route == "/v2/repository/index":
            return Role.SIDE
        return Role.OPERATOR

    def wants_whole_body(self, call: Call) -> bool:
        return True

    def is_repeatable(self, call: Call) -> bool:
        if not _INFERENCE.fullmatch(call.route):
            return super().is_repeatable(call)
        if h.is_compressed(call.headers):  # it may be part of a sequence
            return False
        return call.body is not None and b"shared_memory_region" not in call.body.raw and not self.affinity(call)

    def affinity(self, call: Call) -> bytes | None:
        if call.body is None or b"sequence_id" not in call.body.raw:
            return None
        parameters = (_json_part(call, call.body.raw) or {}).get("parameters")
        sequence = parameters.get("sequence_id") if isinstance(parameters, dict) else None
        return repr(sequence).encode() if sequence else None

    def with_model(self, call: Call, model: str) -> Call | None:
        named = _MODEL_PREFIX.match(call.route)
        if named is None or call.route == "/v2/models/stats":
            return None
        # A version belongs to the model that was replaced, so it goes too.
        route = f"/v2/models/{model}{call.route[named.end() :]}"
        return call._replace(path=quote(route), route=route)

    def generation(self, call: Call) -> Generation | None:
        found = _INFERENCE.fullmatch(call.route)
        return Generate(call, found["model"]) if found and found["verb"] != "infer" and call.method == "POST" else None

    def neutral_answer(self, call: Call) -> Reply | None:
        return self.text_answer(call, "")

    def text_answer(self, call: Call, text: str) -> Reply | None:
        generation = self.generation(call)
        return generation.reply_with(generation.compose(text)) if generation else None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        # tritonclient raises TypeError while printing anything but a string here.
        return json_reply({"error": message}, status)


def _json_part(call: Call, raw: bytes) -> Document | None:
    """Binary tensors follow the JSON, whose length a header gives."""
    length = h.first(call.headers, _JSON_LENGTH)
    if length is None:
        return call.document
    return parse(raw[: int(length)]) if length.isdigit() and len(length) < 12 else None
