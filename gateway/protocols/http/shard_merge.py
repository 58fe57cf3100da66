"""Merges the shards' answers to a plain HTTP search, by the list and the score field that the plan names."""

from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from gateway.core import Request
from gateway.core.bodies.body import Body, Document
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.http.paging import Path, asks_for_later_page, count, form_of, leaves, parameters_of
from gateway.protocols.shard_search import Search, best_first, cannot_merge, checked_score

_MAX_NOTED = 64  # chosen: keeps the note small


class Fields(NamedTuple):
    """The plan's `merge` fields, as paths of keys. An empty path is unset; for `results` it is the answer itself."""

    results: Path
    score: Path
    name: Path
    limit: Path
    offset: Path
    totals: list[Path]
    not_paging: list[str]


class Listed(Search):
    def __init__(self, request: Request, fields: Fields, *, ascending: bool) -> None:
        if request.method not in ("GET", "POST"):
            raise cannot_merge("only a GET or a POST can be a search")
        if not request.repeatable:
            raise cannot_merge("this call may be a write, since the stage's `idempotent` does not cover it")
        if request.body is None or (request.body.raw and not request.body.content):
            raise cannot_merge("this request is compressed or over 1 MB, so it is not known which page it asks for")
        self.request, self._fields, self._ascending = request, fields, ascending
        self._stated = parameters_of(request)
        self._refuse_other_paging()
        limit, self._offset = count(self._stated.get(fields.limit)), count(self._stated.get(fields.offset)) or 0
        self._end = None if limit is None else self._offset + limit
        if self._offset and self._end is None:
            raise cannot_merge(f"a request with an offset must also state its {'.'.join(fields.limit)}")
        if self._offset:  # the results wanted may all be on one shard, and so may those that the offset skips
            self._restate(fields.offset, 0)
            self._restate(fields.limit, self._end)

    def _refuse_other_paging(self) -> None:
        fields = self._fields
        for path, value in self._stated.items():
            name = ".".join(path)
            if path == fields.offset and value and count(value) is None:
                raise cannot_merge(f"its {name} is not a whole number")
            if path in (fields.offset, fields.limit) or name in fields.not_paging:
                continue
            # Beside the limit, the names of the blocks around it say nothing.
            is_paging = asks_for_later_page(path[-1:] if path[:-1] == fields.limit[:-1] else path, value)
            if is_paging and f"{name}={value}" not in fields.not_paging:
                fix = "name an offset under `merge.offset`, or a field that is none under `merge.not_paging`"
                raise cannot_merge(f"{name[:80]!r} seems to ask for a later page ({fix})")

    def _restate(self, path: Path, number: int | None) -> None:
        def restated(encoded: str) -> str:
            return "&".join(pair if dict(parse_qsl(each)).get(name) else each for each in encoded.split("&"))

        request, name = self.request, ".".join(path)
        pair = urlencode({name: number})
        if path in dict(leaves(request.document or {})):
            request = request.with_document(_with(request.document, path, type(self._stated[path])(number)))
        elif form := form_of(request):
            request = request.with_body(Body(restated(form).encode("latin-1")))
        self.request = replace(request, query=restated(request.query))

    def read(self, answer: Any) -> Any:
        if (results := _at(answer, self._fields.results)) is None:  # how Go writes an empty list
            answer, results = _with(answer, self._fields.results, []), []
        if not isinstance(results, list):
            raise TypeError("The results are not a list.")
        for result in results:
            checked_score(_at(result, self._fields.score))
            _at(result, self._fields.name)
        return answer

    def merged(self, parts: list[Any], about: Document | None) -> Any:
        fields = self._fields
        name = (lambda result: _at(result, fields.name)) if fields.name else None
        results = (result for answer in parts for result in _at(answer, fields.results))
        best = best_first(results, lambda result: _at(result, fields.score), name, ascending=self._ascending)
        answer = _with(parts[0], fields.results, best[self._offset : self._end])
        return self._with_totals(answer, parts) if fields.results else answer

    def _with_totals(self, answer: Document, parts: list[Document]) -> Document:
        """Add up the shards' totals, and note every other number, since even equal ones may be each shard's own."""
        shards, noted = [dict(leaves(part)) for part in parts], []
        for path, own in shards[0].items():
            values = [shard.get(path) for shard in shards]
            if path in self._fields.totals and all(type(value) in (int, float) for value in values):
                answer = _with(answer, path, sum(value or 0 for value in values))
            elif path != self._fields.results and (type(own) in (int, float) or values.count(own) < len(values)):
                noted.append(".".join(path))
        return answer | {NOTE_KEY: {"first_shard": noted[:_MAX_NOTED]}} if noted else answer


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _with(value: Any, path: Path, part: Any) -> Any:
    return value | {path[0]: _with(value[path[0]], path[1:], part)} if path else part
