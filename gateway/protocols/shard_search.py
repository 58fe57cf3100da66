"""Scatter-gather searches: each shard is asked, and their answers are merged into one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from gateway.core import Request
from gateway.core.bodies.body import Document, dump
from gateway.core.failures import Rejected


class Search(ABC):
    request: Request  # what each shard is asked
    about: str | None = None  # the route that says how it is scored, if that must be looked up

    @abstractmethod
    def read(self, answer: Any) -> Any:
        """Check and return one shard's part of the answer. Raises one of MALFORMED if it cannot be merged."""

    @abstractmethod
    def merged(self, parts: list[Any], about: Document | None) -> Any: ...


def cannot_merge(why: str) -> Rejected:
    return Rejected(400, "not_mergeable", f"This upstream has shards, and {why}. Call the shards directly for that.")


def checked_score(score: object) -> float:
    if isinstance(score, bool) or not isinstance(score, int | float) or not abs(score) < math.inf:
        raise TypeError("A result has no score.")
    return score


def best_first(
    results: Iterable[Any], score: Callable[[Any], float], name: Callable[[Any], object] | None, *, ascending: bool
) -> list[Any]:
    """Sort results by score, and keep once a result that is on two shards while it is being moved.

    Shards may also each number their own from 1, so the same `name` with another score is another result.
    """
    ordered = sorted(results, key=score, reverse=not ascending)
    if name is None:
        return ordered
    best: dict[bytes, Any] = {}
    for result in ordered:
        best.setdefault(dump([name(result), float(score(result))]), result)
    return list(best.values())
