"""For kind http: a list and a score field that the plan names."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from gateway.core.body import Document
from gateway.core.call import Call
from gateway.dialects.merging import Search, best_first, cannot_merge, checked_score


class Fields(NamedTuple):
    """Each is a path of keys. The list's is empty if the answer is the list itself."""

    results: list[str]
    score: list[str]
    name: list[str] | None
    limit: list[str] | None


class Listed(Search):
    def __init__(self, call: Call, fields: Fields, *, ascending: bool) -> None:
        if call.method not in ("GET", "POST"):
            raise cannot_merge("only a GET or a POST can be a search")
        if not call.repeatable:
            raise cannot_merge("this call may be a write, since the stage's `idempotent` does not cover it")
        self.call, self._fields, self._ascending = call, fields, ascending

    def read(self, answer: Any) -> Any:
        if (results := _at(answer, self._fields.results)) is None:  # how Go writes an empty list
            return _with(answer, self._fields.results, [])
        if not isinstance(results, list):
            raise TypeError("The results are not a list.")
        for result in results:
            checked_score(_at(result, self._fields.score))
            _at(result, self._fields.name or [])
        return answer

    def merged(self, parts: list[Any], about: Document | None) -> Any:
        fields, lists = self._fields, [_at(answer, self._fields.results) for answer in parts]
        name = (lambda result: _at(result, fields.name or [])) if fields.name else None
        results = (result for each in lists for result in each)
        best = best_first(results, lambda result: _at(result, fields.score), name, ascending=self._ascending)
        return _with(parts[0], fields.results, best[: self._limit()])

    def _limit(self) -> int | None:
        if (path := self._fields.limit) is None:
            return None
        try:
            stated = _at(self.call.document, path)
        except (TypeError, KeyError):
            stated = dict(parse_qsl(self.call.query)).get(".".join(path))
        text = str(stated).removesuffix(".0")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value[key]
    return value


def _with(value: Any, path: list[str], part: Any) -> Any:
    return value | {path[0]: _with(value[path[0]], path[1:], part)} if path else part
