"""Qdrant's description of a collection, with the counts of all shards."""

from typing import Any

from gateway.core import Request
from gateway.core.bodies.body import Document
from gateway.protocols.shard_search import Search

_STATUSES = ("green", "grey", "yellow", "red")  # from best to worst


class Collection(Search):
    def __init__(self, request: Request) -> None:
        self.request = request

    def read(self, answer: Any) -> Any:
        _counts(answer["result"])
        return answer

    def merged(self, parts: list[Any], about: Document | None) -> Any:
        results = [part["result"] for part in parts]
        whole, counts = results[0], [_counts(result) for result in results]
        for block, key in counts[0]:
            owner = whole if block is None else whole["payload_schema"][block]
            owner[key] = sum(each.get((block, key), 0) for each in counts)
        if statuses := [result["status"] for result in results if result.get("status") in _STATUSES]:
            whole["status"] = max(statuses, key=_STATUSES.index)
        return parts[0]


def _counts(result: Document) -> dict[tuple[str | None, str], int]:
    """Return a collection's counts, keyed by the payload field that each is about, if any, and by its name."""
    own = {(None, key): value for key, value in result.items() if key.endswith("_count")}
    indexed = {(name, "points"): index.get("points") for name, index in (result.get("payload_schema") or {}).items()}
    return {place: count for each in (own, indexed) for place, count in each.items() if type(count) is int}
