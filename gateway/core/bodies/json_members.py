"""Reads a JSON object member by member, for a request that is too large or too odd for the fast parser.

Its settings are parsed. Its bulk, and any value that the fast parser refuses, stay as the bytes that they were.
"""

import re
from dataclasses import dataclass

from gateway.core.bodies.body import Document, Unparsed, parse, parse_editable
from gateway.core.bodies.chunks import Data, paced, slices

_MAX_MEMBERS = 1024  # memory bound
_MAX_PARSED_BYTES = 256 << 10  # of all members together, the smallest first
_LONGEST_KEY_BYTES = 1024  # memory bound

# What matters outside the object (a BOM or a C string's NUL does not), among its members, and inside one of them.
_OUTSIDE, _AMONG, _INSIDE = re.compile(rb"[^\s\xef\xbb\xbf\0]"), re.compile(rb"[][{},:]"), re.compile(rb"[][{}]")

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_MAX_LEVELS_SKIPPED = 16  # chosen: deeper than a usual tensor, and each level costs one pass


@dataclass(slots=True)
class _Member:
    start: int
    colon: int = 0
    end: int = 0
    items: int = 0


async def read_members(data: Data) -> Document | None:
    """Return the members of a JSON object, or None for other data. Unparsed values are left for the server to check."""
    scanner = _Scanner()
    try:
        async for piece in paced(slices(data)):
            scanner.feed(piece)
        members = scanner.finish()
    except ValueError:
        return None
    parsed, room = set(), _MAX_PARSED_BYTES
    for member in sorted(members, key=lambda each: each.end - each.start):
        if (room := room - (member.end - member.start)) >= 0:
            parsed.add(member.start)
    document: Document = {}
    async for member in paced(members):
        key, value = bytes(data[member.start : member.colon]), data[member.colon + 1 : member.end]
        one = parse_editable(b"{%b:%b}" % (key, bytes(value)), strictly=True) if member.start in parsed else None
        if one is None and (name := parse(b"{%b:0}" % key)) is not None:
            one = dict.fromkeys(name, Unparsed(value, member.items))
        if one is None:
            return None
        document |= one
    return document


class _Scanner:
    """Finds where each top-level member lies. Raises ValueError for anything but one object."""

    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._offset = self._depth = 0
        self._is_in_string = self._is_escaped = False

    def feed(self, piece: bytes) -> None:
        text, position = self._without_strings(piece), 0
        if self._depth > 2 and self._skip(text):
            text = b""
        while position < len(text):
            found = (_OUTSIDE, _AMONG, _INSIDE)[min(self._depth, 2)].search(text, position)
            end = len(text) if found is None else found.start()
            if self._depth == 2 and self._members[-1].items:
                self._members[-1].items += text.count(b",", position, end)
            if found is not None:
                self._saw(found[0], self._offset + end)
            position = end + 1
        self._offset += len(piece)

    def finish(self) -> list[_Member]:
        have_keys = all(0 < each.colon - each.start <= _LONGEST_KEY_BYTES for each in self._members)
        if self._depth or not (self._members and have_keys):
            raise ValueError("The object is not closed, or a member has no key.")
        return self._members

    def _skip(self, text: bytes) -> bool:
        """Pass over a piece deep inside one member, such as a tensor's rows, with no step for each bracket."""
        unmatched = text.translate(_AS_SQUARE, _NOT_BRACKETS)
        for _ in range(_MAX_LEVELS_SKIPPED):
            unmatched = unmatched.replace(b"[]", b"")
        closed = unmatched.count(b"]")
        if self._depth - closed <= 2:
            return False
        self._depth += len(unmatched) - 2 * closed
        return True

    def _without_strings(self, piece: bytes) -> bytes:
        """Blank the text of a piece's strings, keeping its length. The result is empty if it is all such text."""
        if self._is_escaped:
            piece = b" " + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._is_escaped = piece.endswith(b"\\")
        if b'"' not in piece:
            return b"" if self._is_in_string else piece
        runs, first_string = piece.split(b'"'), 0 if self._is_in_string else 1
        runs[first_string::2] = [b" " * len(run) for run in runs[first_string::2]]
        self._is_in_string ^= len(runs) % 2 == 0
        return b'"'.join(runs)

    def _saw(self, mark: bytes, at: int) -> None:
        members = self._members
        if self._depth > 1:
            self._depth += 1 if mark in b"[{" else -1
        elif self._depth == 0 and mark == b"{" and not members:
            self._depth = 1
            members.append(_Member(at + 1))
        elif self._depth == 0 or mark == b"]" or len(members) > _MAX_MEMBERS:
            raise ValueError("It is not one object, or has too many members.")
        elif mark == b":":
            members[-1].colon = members[-1].colon or at
        elif mark in b"[{":
            self._depth, members[-1].items = 2, int(mark == b"[")
        elif mark == b",":
            members[-1].end = at
            members.append(_Member(at + 1))
        else:
            self._depth, members[-1].end = 0, at
