"""For kind http: a list and a score field that the plan names."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from gateway.core.body import Document
from gateway.core.call import Call
from gateway.dialects.merging import Search, best_first, cannot_merge, checked_score
from gateway.dialects.notes import NOTE_KEY

Path = tuple[str, ...]

# What search APIs call a request's place in the results. The first group are also words for dates and filters.
_SKIPS = re.compile(r"offset|from|skip|start|page(_?(number|num|no|index))?", re.IGNORECASE)
_CURSORS = re.compile(r"\w*(cursor|page_?token|scroll_?id|search_?after|continuation(_?token)?)", re.IGNORECASE)
_PAGING_BLOCKS = ("params", "options", "paging", "pagination", "page")
_MOST_NOTED = 64


class Fields(NamedTuple):
    """Each is a path of keys, empty if the plan names none. The list's is empty if the answer is the list itself."""

    results: Path
    score: Path
    name: Path
    limit: Path
    offset: Path
    totals: list[Path]


class Listed(Search):
    def __init__(self, call: Call, fields: Fields, *, ascending: bool) -> None:
        if call.method not in ("GET", "POST"):
            raise cannot_merge("only a GET or a POST can be a search")
        if not call.repeatable:
            raise cannot_merge("this call may be a write, since the stage's `idempotent` does not cover it")
        if call.body is None or (call.body.raw and not call.body.content):
            raise cannot_merge("this request is compressed or over 1 MB, so it is not known which page it asks for")
        self.call, self._fields, self._ascending = call, fields, ascending
        self._stated = self._parameters()
        self._refuse_other_paging()
        limit, self._offset = _count(self._stated.get(fields.limit)), _count(self._stated.get(fields.offset)) or 0
        self._end = None if limit is None else self._offset + limit
        if self._offset and self._end is None:
            raise cannot_merge(f"a request with an offset must also state its {'.'.join(fields.limit)}")
        if self._offset:  # the results wanted may all be on one shard, and so may those that the offset skips
            self._restate(fields.offset, 0)
            self._restate(fields.limit, self._end)

    def _parameters(self) -> dict[Path, Any]:
        """Of the query string and the body together."""
        stated = {tuple(key.split(".")): value for key, value in parse_qsl(self.call.query)}
        return stated | dict(_leaves(self.call.document or {}))

    def _refuse_other_paging(self) -> None:
        fields = self._fields
        for path, value in self._stated.items():
            *block, key = path
            if path == fields.offset and value and _count(value) is None:
                raise cannot_merge(f"its {'.'.join(path)} is not a whole number")
            is_near = not block or block[-1] in _PAGING_BLOCKS or path[:-1] == fields.limit[:-1]
            if not is_near or path in (fields.offset, fields.limit):
                continue
            may_skip = _SKIPS.fullmatch(key) and (not fields.offset or key.lower().startswith("page"))
            if (may_skip and _count(value)) or (value and _CURSORS.fullmatch(key)):
                why = "only an offset that `merge.offset` names can be merged"
                raise cannot_merge(f"{'.'.join(path)[:80]!r} seems to ask for a later page: {why}")

    def _restate(self, path: Path, number: int | None) -> None:
        call, name = self.call, ".".join(path)
        if path in dict(_leaves(call.document or {})):
            call = call.with_document(_with(call.document, path, type(self._stated[path])(number)))
        pairs = (
            urlencode({name: number}) if dict(parse_qsl(each)).get(name) else each for each in call.query.split("&")
        )
        self.call = call._replace(query="&".join(pairs))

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
        return self._with_figures(answer, parts) if fields.results else answer

    def _with_figures(self, answer: Document, parts: list[Document]) -> Document:
        """Equal numbers may still be each shard's own, so any that is not added up is noted."""
        shards, noted = [dict(_leaves(part)) for part in parts], []
        for path, own in shards[0].items():
            values = [shard.get(path) for shard in shards]
            if path in self._fields.totals and all(type(value) in (int, float) for value in values):
                answer = _with(answer, path, sum(value or 0 for value in values))
            elif path != self._fields.results and (type(own) in (int, float) or values.count(own) < len(values)):
                noted.append(".".join(path))
        return answer | {NOTE_KEY: {"first_shard": noted[:_MOST_NOTED]}} if noted else answer


def _count(stated: object) -> int | None:
    text = str(stated).removesuffix(".0")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def _leaves(block: Document, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in block.items():
        if isinstance(value, dict) and len(above) < 8:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _with(value: Any, path: Path, part: Any) -> Any:
    return value | {path[0]: _with(value[path[0]], path[1:], part)} if path else part
