"""Qdrant's REST API. Reads and writes share paths, so method and whole path are matched together."""

import math
import re

from gateway.core.call import Call, Traits
from gateway.core.priority import Priority
from gateway.core.reply import Reply, json_reply
from gateway.dialects.http import SAFE_METHODS, Dialect, Role
from gateway.dialects.merging.listed import Fields
from gateway.dialects.merging.points import Points
from gateway.dialects.notes import SKIPPED

_COLLECTION = r"/collections/[^/]+"
_READING_POST = re.compile(
    rf"{_COLLECTION}/(facet|points(/(?P<verb>query|search|recommend|discover)(/(?P<form>batch|groups))?"
    r"|/scroll|/count|/search/matrix/(pairs|offsets))?)"
)
_ONE_POINT = re.compile(rf"{_COLLECTION}/points/[^/]+")
_RANDOM_SAMPLE = re.compile(rb'"sample"\s*:\s*"random"')
_STATUS = re.compile(r"/(|healthz|livez|readyz|metrics|aliases|cluster)")
_RESHAPES_THE_CLUSTER = re.compile(rf"{_COLLECTION}/(cluster|shards.*|snapshots/(upload|recover))", re.IGNORECASE)
_NO_POINTS: dict[str, object] = {
    "points": [],
    "scroll": {"points": [], "next_page_offset": None},
    "facet": {"hits": []},
}


class Qdrant(Dialect):
    health_path = "/readyz"

    def role(self, method: str, route: str) -> Role:
        is_read = method in SAFE_METHODS
        if (method == "POST" and _READING_POST.fullmatch(route)) or (method == "GET" and _ONE_POINT.fullmatch(route)):
            return Role.STAGE
        if f"{route}/".startswith("/collections/"):
            return Role.OPERATOR if not is_read and _RESHAPES_THE_CLUSTER.fullmatch(route) else Role.SIDE
        return Role.SIDE if is_read and _STATUS.fullmatch(route) else Role.OPERATOR

    def wants_whole_body(self, call: Call) -> bool:
        return self.is_repeatable(call)

    def is_repeatable(self, call: Call) -> bool:
        return super().is_repeatable(call) or self.role(call.method, call.route) is Role.STAGE

    def always_answers(self, call: Call) -> bool:
        return True

    def is_cacheable(self, call: Call) -> bool:
        return call.body is not None and not _RANDOM_SAMPLE.search(bytes(call.body.raw))

    def with_model(self, call: Call, model: str) -> Call | None:
        return None

    def forwarded(self, call: Call, priority: Priority | None, left_s: float | None) -> Call:
        if left_s is None:
            return call
        pairs = [pair for pair in call.query.split("&") if pair]
        stated = (int(found[1]) for pair in pairs if (found := re.fullmatch(r"timeout=([1-9][0-9]{0,8})", pair)))
        seconds = min([max(math.ceil(left_s), 1), *stated])  # it takes only whole seconds
        others = (pair for pair in pairs if pair.partition("=")[0] != "timeout")
        return call._replace(query="&".join([*others, f"timeout={seconds}"]))

    def search(self, call: Call, fields: Fields, ascending: bool | None) -> Points:
        return Points(call, ascending=ascending)

    def model(self, call: Call) -> str | None:
        return None

    def operation(self, call: Call) -> str | None:
        return "retrieval"

    def neutral_answer(self, call: Call, traits: Traits) -> Reply | None:
        result = _no_points(call)
        return None if result is None else json_reply({"result": result, "status": "ok", "time": 0.0, **SKIPPED})

    def text_answer(self, call: Call, text: str) -> Reply | None:
        return None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        return json_reply({"status": {"error": message}, "time": 0.0}, status)


def _no_points(call: Call) -> object | None:
    """None for a count or a matrix: "0" would be a wrong answer, not a neutral one."""
    found = _READING_POST.fullmatch(call.route)
    if found is None:
        return None
    if found["verb"] is None:
        return _NO_POINTS.get(call.route.rpartition("/")[2])
    if found["form"] == "groups":
        return {"groups": []}
    one: object = {"points": []} if found["verb"] == "query" else []
    if found["form"] is None:
        return one
    searches = (call.document or {}).get("searches")
    return [one] * len(searches) if isinstance(searches, list) else None
