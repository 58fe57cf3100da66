"""Qdrant over gRPC. The methods and fields are those of its points.proto and the services beside it."""

import math
import re

from gateway.core import Priority, Reply, Request, Trace, Traits
from gateway.protocols.grpc.messages import Fields, Message, declare, edited, parsed
from gateway.protocols.grpc.protocol import Grpc
from gateway.protocols.http.protocol import Role

_POINTS = "/qdrant.Points/"


def _read(timeout: int, **others: tuple[int, str]) -> Fields:
    return {"timeout": (timeout, "uint64"), **others}


_QUERY = {"prefetch": (2, "repeated Prefetch"), "query": (3, "Scoring")}
# The stage's work, by method.
_READS = {
    "Query": _read(15, offset=(9, "uint64"), **_QUERY),
    "Search": _read(13, offset=(9, "uint64")),
    "Recommend": _read(19, offset=(10, "uint64")),
    "Discover": _read(13, offset=(8, "uint64")),
    "QueryBatch": _read(4, searches=(2, "repeated Query")),
    "SearchBatch": _read(4, searches=(2, "repeated Search")),
    "RecommendBatch": _read(4, searches=(2, "repeated Recommend")),
    "DiscoverBatch": _read(4, searches=(2, "repeated Discover")),
    "QueryGroups": _read(16, **_QUERY),
    "SearchGroups": _read(14),
    "RecommendGroups": _read(20),
    "Get": _read(8),
    "Scroll": _read(11),
    "Count": _read(6),
    "Facet": _read(6),
    "SearchMatrixPairs": _read(6),
    "SearchMatrixOffsets": _read(6),
}
_MESSAGES = declare(
    Scoring={"order_by": (5, "bytes"), "sample": (7, "int32")},
    Prefetch={"prefetch": (1, "repeated Prefetch"), "query": (2, "Scoring")},
    **_READS,
)
_READ_MESSAGES = {_POINTS + method: _MESSAGES[method] for method in _READS}
_SEARCH = re.compile(f"{_POINTS}(Query|Search|Recommend|Discover)(?P<form>Batch|Groups|)")
# Each release adds methods, so these list what may pass, and all else is the operator's.
_OTHER_METHODS = {
    Role.SIDE: re.compile(
        r"/qdrant\.(Qdrant/HealthCheck|Snapshots/(Create|List)"
        r"|Points/(Upsert|Delete|UpdateBatch|(Update|Delete)Vectors|(Set|Overwrite|Delete|Clear)Payload"
        r"|(Create|Delete)FieldIndex|CreateVectorName)"
        r"|Collections/(Get|List|Create|Update|(Update|List|ListCollection)Aliases|Collection(ClusterInfo|Exists)"
        r"|ListShardKeys))"
    ),
    Role.DESTRUCTIVE: re.compile(r"/qdrant\.((Collections|Snapshots)/Delete|Points/DeleteVectorName)"),
}
_EMPTY_RESULT = b"\x0a\x00"  # field 1, of no length


class QdrantGrpc(Grpc):
    def _role_of(self, route: str) -> Role:
        if route in _READ_MESSAGES:
            return Role.STAGE
        return next((role for role, methods in _OTHER_METHODS.items() if methods.fullmatch(route)), Role.OPERATOR)

    def is_unary(self, route: str) -> bool:
        return self._role_of(route) is not Role.OPERATOR or super().is_unary(route)

    def read_message(self, request: Request) -> None:
        request.repeatable = request.route in _READ_MESSAGES

    def is_cacheable(self, request: Request) -> bool:
        searches = _searches(request) if request.route.startswith(f"{_POINTS}Query") else []
        return searches is not None and not any(map(_is_random, searches))

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        def state(message: Message) -> None:
            message.timeout = min(message.timeout or seconds, seconds)

        if left_s is None:
            return request
        seconds = max(math.ceil(left_s), 1)  # it takes only whole seconds
        return edited(request, _READ_MESSAGES[request.route], state)

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        """An empty result for a search. For a scroll, a fetch or a count it would be wrong."""
        found = _SEARCH.fullmatch(request.route)
        if found is None or (searches := _searches(request)) is None or any(map(_is_a_page, searches)):
            return None
        return Reply(200, [], _EMPTY_RESULT * len(searches) if found["form"] else b"")


def _searches(request: Request) -> list[Message] | None:
    message = parsed(_READ_MESSAGES[request.route], request.body)
    return None if message is None else list(getattr(message, "searches", [message]))


def _is_random(query: Message) -> bool:
    return bool(query.query.HasField("sample")) or any(map(_is_random, query.prefetch))


def _is_a_page(search: Message) -> bool:
    """Whether a search pages, so that an empty answer would end its reader's loop. A query with no scores does."""
    if getattr(search, "offset", 0):
        return True
    if not hasattr(search, "query"):
        return False
    return bool(search.query.HasField("order_by")) or not (search.HasField("query") or search.prefetch)
