"""Reads a path as the most lenient server would, and as the strictest, so that no spelling slips past a rule."""

import fnmatch
import re
from collections.abc import Sequence
from urllib.parse import unquote

_PLAIN = re.compile(r"(/[\w-]+)+", re.ASCII)
_DECODING_ROUNDS = 3  # a proxy in front of the server may decode once more


def route_of(path: str) -> str:
    """Normalise a path: decoded, with no empty or `.` segments and no `;parameters`. `..` stays, to be refused."""
    if _PLAIN.fullmatch(path):
        return path
    for _ in range(_DECODING_ROUNDS if "%" in path else 0):
        path = unquote(path)
    segments = (segment.partition(";")[0].strip() for segment in path.replace("\\", "/").split("/"))
    return "/" + "/".join(segment for segment in segments if segment not in ("", "."))


def literal_route_of(path: str) -> str:
    """Decode a path and keep each segment whole: to Qdrant, `;c` and `a%2Fb` are names like any other."""
    return "/" + "/".join(unquote(segment).replace("/", "%2F") for segment in path.split("/") if segment)


def climbs(route: str) -> bool:
    return "/../" in f"{route}/"


def matches(method: str, route: str, patterns: Sequence[str]) -> bool:
    """Match a route against glob patterns, which may begin with a method.

    A route with `..` matches only a pattern that has it too: `/v1/*` is not `/v1/../x`.
    """
    return bool(patterns) and any(
        fnmatch.fnmatchcase(route if pattern.startswith(("/", "*")) else f"{method} {route}", _untrailed(pattern))
        and (climbs(pattern) or not climbs(route))
        for pattern in patterns
    )


def _untrailed(pattern: str) -> str:
    return re.sub(r"(?<=[^/ ])/+$", "", pattern)
