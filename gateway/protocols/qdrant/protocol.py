"""Qdrant's REST API. Reads and writes share paths, so method and whole path are matched together."""

import math
import re
from dataclasses import replace

from gateway.core import Priority, Reply, Request, Trace, Traits, json_reply
from gateway.protocols.budget_field import SKIPPED
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol, Role
from gateway.protocols.http.shard_merge import Fields
from gateway.protocols.qdrant.collection import Collection
from gateway.protocols.qdrant.points import Points

_COLLECTION = r"/collections/[^/]+"
_SEARCH = re.compile(rf"{_COLLECTION}/points/(?P<verb>query|search|recommend|discover)(/(?P<form>batch|groups))?")
# Each release adds routes, so these list what may pass, and all else is the operator's.
_ROUTES = {
    Role.STAGE: (
        f"POST {_SEARCH.pattern}",
        f"POST {_COLLECTION}/(facet|points(/scroll|/count|/search/matrix/(pairs|offsets))?)",
        f"GET {_COLLECTION}/points/[^/]+",
    ),
    Role.SIDE: (
        "GET /(|healthz|livez|readyz|metrics|aliases|cluster|collections)",
        f"GET {_COLLECTION}(/(exists|aliases|cluster|optimizations|shards))?",
        f"GET {_COLLECTION}(/shards/[^/]+)?/(snapshot|snapshots(/[^/]+)?)",
        f"PUT {_COLLECTION}/points(/payload|/vectors)?",
        f"POST {_COLLECTION}/points/(batch|delete|payload(/delete|/clear)?|vectors/delete)",
        f"(PUT|PATCH) {_COLLECTION}",
        f"PUT {_COLLECTION}/(index|vectors/[^/]+)",
        f"DELETE {_COLLECTION}/index/[^/]+",
        f"POST (/collections/aliases|{_COLLECTION}/snapshots)",
    ),
    Role.DESTRUCTIVE: (f"DELETE {_COLLECTION}(/(snapshots|vectors)/[^/]+)?",),
}
_ROLES = {role: re.compile("|".join(routes)) for role, routes in _ROUTES.items()}
_RANDOM_SAMPLE = re.compile(rb'"sample"\s*:\s*"random"')


class Qdrant(HttpProtocol):
    health_path = "/readyz"

    def role(self, method: str, route: str) -> Role:
        if method == "GET" or method not in SAFE_METHODS:
            return _role_of(f"{method} {route}")
        # A browser asks with OPTIONS before any call.
        is_known = f"{route}/".startswith("/collections/") or _role_of(f"GET {route}") is Role.SIDE
        return Role.SIDE if is_known else Role.OPERATOR

    def wants_whole_body(self, request: Request) -> bool:
        return self.is_repeatable(request)

    def is_repeatable(self, request: Request) -> bool:
        return super().is_repeatable(request) or self.role(request.method, request.route) is Role.STAGE

    def always_answers(self, request: Request) -> bool:
        return True

    def is_cacheable(self, request: Request) -> bool:
        return request.body is not None and not _RANDOM_SAMPLE.search(bytes(request.body.raw))

    def with_model(self, request: Request, model: str) -> Request | None:
        return None

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        if left_s is None:
            return request
        pairs = [pair for pair in request.query.split("&") if pair]
        stated = (int(found[1]) for pair in pairs if (found := re.fullmatch(r"timeout=([1-9][0-9]{0,8})", pair)))
        seconds = min([max(math.ceil(left_s), 1), *stated])  # it takes only whole seconds
        others = (pair for pair in pairs if pair.partition("=")[0] != "timeout")
        return replace(request, query="&".join([*others, f"timeout={seconds}"]))

    def search(self, request: Request, fields: Fields, ascending: bool | None) -> Points:
        return Points(request, ascending=ascending)

    def description(self, request: Request) -> Collection | None:
        return Collection(request) if request.method == "GET" and re.fullmatch(_COLLECTION, request.route) else None

    def model(self, request: Request) -> str | None:
        return None

    def operation_name(self, request: Request) -> str | None:
        return "retrieval"

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        result = _no_points(request)
        return None if result is None else json_reply({"result": result, "status": "ok", "time": 0.0, **SKIPPED})

    def text_answer(self, request: Request, text: str) -> Reply | None:
        return None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        return json_reply({"status": {"error": message}, "time": 0.0}, status)


def _role_of(request_line: str) -> Role:
    return next((role for role, routes in _ROLES.items() if routes.fullmatch(request_line)), Role.OPERATOR)


def _no_points(request: Request) -> object | None:
    """Return an empty result for a search. For a scroll, a fetch or a count it would be wrong, so return None."""
    found, document = _SEARCH.fullmatch(request.route), request.document or {}
    if found is None:
        return None
    searches = document.get("searches") if found["form"] == "batch" else [document]
    if not isinstance(searches, list) or any(_is_a_page(each, found["verb"]) for each in searches):
        return None
    if found["form"] == "groups":
        return {"groups": []}
    one: object = {"points": []} if found["verb"] == "query" else []
    return [one] * len(searches) if found["form"] == "batch" else one


def _is_a_page(search: object, verb: str) -> bool:
    """Whether a search pages, so that an empty answer would end its reader's loop. A query with no scores does."""
    if not isinstance(search, dict) or search.get("offset"):
        return True
    query = search.get("query")
    is_a_list = (query is None and not search.get("prefetch")) or (isinstance(query, dict) and query.get("order_by"))
    return verb == "query" and bool(search) and bool(is_a_list)
