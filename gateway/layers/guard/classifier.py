"""Writes a check's request from the plan's template, and reads the verdict in its answer. It does no I/O."""

import re
from typing import Any, NamedTuple

import orjson

from gateway.core import Request
from gateway.core.bodies.body import MAX_PARSED_BYTES, dump
from gateway.core.bodies.upload import Upload
from gateway.core.failures import UpstreamFailed
from gateway.core.http import headers as h
from gateway.plan.schema.guard import PROMPT, TEXT, Guard
from gateway.protocols.paths import route_of

_PLACEHOLDER = re.compile(f"{re.escape(TEXT)}|{re.escape(PROMPT)}")
_POSITION = re.compile(r"-?\d{1,9}", re.ASCII)
_HEADERS = [(h.CONTENT_TYPE, b"application/json"), (b"accept-encoding", b"identity")]


class Verdict(NamedTuple):
    objects: bool
    values: list[Any]  # as the answer has them. A chat model's may quote the text, so they are never logged.


class Unreadable(UpstreamFailed):
    """An answer has no verdict. The cause never quotes the answer."""

    def __init__(self, cause: str) -> None:
        super().__init__("no_verdict", cause)


def request_for(guard: Guard, text: str, prompt: str) -> Request:
    body = dump(_filled(guard.request, {TEXT: text, PROMPT: prompt}))
    (upload := Upload(len(body))).add(body, last=True)
    path, _, query = guard.path.partition("?")
    return Request("POST", path, route_of(path), query, list(_HEADERS), upload)


def _filled(template: Any, values: dict[str, str]) -> Any:
    """In one pass, so that a placeholder in the text stays text."""
    if isinstance(template, dict):
        return {key: _filled(member, values) for key, member in template.items()}
    if isinstance(template, list):
        return [_filled(item, values) for item in template]
    return _PLACEHOLDER.sub(lambda found: values[found[0]], template) if isinstance(template, str) else template


def verdict_in(guard: Guard, body: bytes) -> Verdict:
    """Raises Unreadable."""
    try:
        values = [orjson.loads(body[:MAX_PARSED_BYTES])]
    except ValueError:
        raise Unreadable("Its answer is not JSON of at most 1 MB.") from None
    steps = guard.verdict.split(".")
    for count, step in enumerate(steps, 1):
        found = [_members(value, step) for value in values]
        if not all(found):
            raise Unreadable(f"Its answer has nothing at {'.'.join(steps[:count])}.")
        values = [member for members in found for member in members]
    objections = [_objects(guard, value) for value in values]
    return Verdict(any(objections), values)


def _members(holder: Any, step: str) -> list[Any]:
    if isinstance(holder, dict):
        return list(holder.values()) if step == "*" else [holder[step]] if step in holder else []
    if not isinstance(holder, list):
        return []
    if _POSITION.fullmatch(step) and -len(holder) <= int(step) < len(holder):
        return [holder[int(step)]]
    return holder if step == "*" else []


def _objects(guard: Guard, value: object) -> bool:
    if guard.above is not None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise Unreadable(f"Its answer has no number at {guard.verdict}, which `above` needs.")
        return value > guard.above
    if not isinstance(value, str | int) or not str(value).strip():
        raise Unreadable(f"Its answer has no label or flag at {guard.verdict}, which `matches` needs.")
    label = value.strip() if isinstance(value, str) else dump(value).decode()
    return any(re.search(pattern, label, re.IGNORECASE) for pattern in guard.matches)
