"""Merges the shards' answers to Qdrant's query and search routes, one at a time or in a batch."""

import contextlib
import re
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import quote

from gateway.core import Request
from gateway.core.bodies.body import Document, present
from gateway.core.failures import Rejected, UpstreamFailed
from gateway.protocols.generation.answer import MALFORMED
from gateway.protocols.shard_search import Search, best_first, cannot_merge, checked_score

_ROUTE = re.compile(r"(?P<collection>/collections/[^/]+)/points/(?P<verb>query|search)(?P<batch>/batch)?")
_IS_ASCENDING = {"cosine": False, "dot": False, "euclid": True, "manhattan": True}
_DEFAULT_LIMIT = 10  # Qdrant's own default
# The keys of a query whose scores are known to be comparable: its kinds, and the ways to write a vector.
_MERGEABLE = {
    *("nearest", "recommend", "discover", "context"),
    *("indices", "values", "text", "image", "object", "model", "options"),
}
_UNMERGEABLE = {
    "fusion": "fused scores depend on each shard's own results",
    "rrf": "fused scores depend on each shard's own results",
    "formula": "a formula may use scores that depend on each shard's own results",
    "mmr": "MMR's order is not that of its scores",
    "sample": "a random sample has no scores to merge by",
    "order_by": "order_by has no scores to merge by",
    "relevance_feedback": "relevance feedback is not merged",
}


class _Query(NamedTuple):
    offset: int
    end: int
    vector: str | None  # the name of the one whose metric orders it; None if higher is always better
    is_sparse: bool | None  # None if the server makes the vector, from a text or the like


class Points(Search):
    def __init__(self, request: Request, *, ascending: bool | None) -> None:
        """Prepare the query for each shard. If `ascending` is None, the collection's metric decides the order."""
        route, document = _ROUTE.fullmatch(request.route), request.document
        if route is None:
            raise cannot_merge("only /points/query and /points/search, and their batches, are merged")
        self._is_batch, self._is_legacy, self._ascending = bool(route["batch"]), route["verb"] == "search", ascending
        asked = (document or {}).get("searches") if self._is_batch else [document]
        if document is None or not (isinstance(asked, list) and all(isinstance(each, dict) for each in asked)):
            raise cannot_merge("this request is not an uncompressed JSON query of at most 1 MB")
        self._queries = [_query_of(each, is_legacy=self._is_legacy) for each in asked]
        # The results wanted may all be on one shard, and so may those that the offset skips.
        widened = [each | {"offset": 0, "limit": query.end} for each, query in zip(asked, self._queries, strict=True)]
        self.request = request.with_document(document | {"searches": widened} if self._is_batch else widened[0])
        if any(self._stated_order(query) is None for query in self._queries):
            self.about = quote(route["collection"])

    def read(self, answer: Any) -> Any:
        results = answer["result"] if self._is_batch else [answer["result"]]
        lists = [list(result if self._is_legacy else result["points"]) for result in results]
        if len(lists) != len(self._queries):
            raise ValueError("The results do not match the queries.")
        for point in (point for points in lists for point in points):
            checked_score(point["score"]), point["id"]
        return lists, checked_score(answer.get("time", 0))

    def merged(self, parts: list[Any], about: Document | None) -> Any:
        results = []
        for position, query in enumerate(self._queries):
            points = (point for lists, _ in parts for point in lists[position])
            best = best_first(points, itemgetter("score"), _identity, ascending=self._is_ascending(query, about))
            best = best[query.offset : query.end]
            results.append(best if self._is_legacy else {"points": best})
        return {"result": results if self._is_batch else results[0], "status": "ok", "time": max(t for _, t in parts)}

    def _stated_order(self, query: _Query) -> bool | None:
        """Whether low scores are best; None if only the collection can say. The plan's is about dense vectors."""
        if query.vector is None or self._ascending is False:
            return False
        return None if self._ascending is None or query.is_sparse is None else not query.is_sparse

    def _is_ascending(self, query: _Query, about: Any) -> bool:
        if (stated := self._stated_order(query)) is not None:
            return stated
        try:
            settings = about["result"]["config"]["params"]
            if (sparse := (settings.get("sparse_vectors") or {}).get(query.vector)) is not None:
                if sparse.get("modifier") == "idf" and self._ascending is None:
                    raise cannot_merge("IDF scores depend on each shard's own texts (`order: desc` merges them anyway)")
                return False
            vectors = settings["vectors"]
            dense = vectors[query.vector] if query.vector else vectors.get("") or vectors
            return _IS_ASCENDING[dense["distance"].lower()]
        except MALFORMED:
            cause = "The collection's metric, which orders the shards' results, could not be read."
            cause += " Set `order`." * (self._ascending is None)
            raise UpstreamFailed("order_unknown", cause) from None


def _identity(point: Document) -> object:
    return point["id"], point.get("payload")


def _query_of(asked: Document, *, is_legacy: bool) -> _Query:
    stated = present(asked)
    offset, limit = stated.get("offset", 0), stated.get("limit", _DEFAULT_LIMIT)
    if not (type(offset) is type(limit) is int and offset >= 0 and limit >= 1):
        raise Rejected(400, "invalid_query", "`limit` must be a whole number from 1, and `offset` one from 0.")
    if is_legacy:
        named = vector if isinstance(vector := asked.get("vector"), dict) else {}
        return _Query(offset, offset + limit, str(named.get("name") or ""), isinstance(named.get("vector"), dict))
    query = asked.get("query")
    if query is None:
        raise cannot_merge("a request with no `query` has no scores to merge by")
    for key, value in query.items() if isinstance(query, dict) else ():
        if value is not None and key not in _MERGEABLE:
            raise cannot_merge(_UNMERGEABLE.get(key, f"it is not known how a query with {key[:40]!r} is scored"))
    if _names_a_point(asked):
        raise cannot_merge("a point that is named by its id is on only one of them")
    has_own_score = isinstance(query, dict) and ("discover" in query or "context" in query or _scores_its_own(query))
    return _Query(offset, offset + limit, None if has_own_score else str(asked.get("using") or ""), _is_sparse(query))


def _is_sparse(query: Any) -> bool | None:
    with contextlib.suppress(*MALFORMED):
        keys = {key for example in (query, *_examples(query)) if isinstance(example, dict) for key in example}
        return True if "indices" in keys else None if keys & {"text", "image", "object"} else False
    return False


def _scores_its_own(query: Document) -> bool:
    recommend = query.get("recommend")
    return isinstance(recommend, dict) and recommend.get("strategy") not in (None, "average_vector")


def _names_a_point(asked: Document) -> bool:
    requests = [asked]
    with contextlib.suppress(*MALFORMED):  # then the shards will say what is wrong with it
        while requests:
            request = requests.pop()
            if any(isinstance(example, int | str) for example in _examples(request.get("query"))):
                return True
            requests += _one_or_many(request.get("prefetch"))
    return False


def _examples(query: Any) -> list[Any]:
    """Return what a query searches near or away from. Each is a vector, or the id of a point."""
    if not isinstance(query, dict):
        return [query]
    recommend, discover = query.get("recommend") or {}, query.get("discover") or {}
    pairs = _one_or_many(query.get("context") or discover.get("context"))
    examples = [query.get("nearest"), discover.get("target")]
    for side in ("positive", "negative"):
        examples += [*(recommend.get(side) or []), *(pair.get(side) for pair in pairs)]
    return examples


def _one_or_many(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
