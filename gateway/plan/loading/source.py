"""Reads a plan file into plain values and remembers the line of each.

Scalars stay text until the schema says what they are. YAML's own guesses would turn the model
`3.10` into 3.1 and the stage `no` into false.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from gateway.plan.loading.variables import Variables
from gateway.plan.problems import Location, Mistake, PlanError, Problem

MAX_FILE_BYTES = 1 << 20  # chosen: far above any real plan
MAX_VALUES = 100_000  # with every alias expanded; chosen: far above any real plan, and stops an alias bomb
MAX_DEPTH = 40  # chosen: far above any real plan, and well within Python's recursion limit

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_START = "Start from the plan in the README, or one in the project's config folder."


class Unquoted(str):
    """A scalar written without quotes, which inside `static.json` may be a number or a boolean."""

    __slots__ = ()


@dataclass
class Node:
    value: Any
    line: int
    children: dict[str | int, "Node"] = field(default_factory=dict)
    size: int = 1
    depth: int = 1
    is_blank: bool = False  # nothing was written, not even `null`

    def line_of(self, location: Location) -> int:
        """The line of the deepest part of `location` that exists."""
        node = self
        for step in location:
            if step not in node.children:
                break
            node = node.children[step]
        return node.line


def read(path: Path, variables: Variables, text: str | None = None) -> Node:
    text = text_of(path)[0] if text is None else text
    reader = _Reader(yaml.parse(variables.mask(text), _LOADER), variables)
    try:
        return reader.document()
    except Mistake as mistake:
        raise PlanError(Problem(str(path), reader.line, mistake.cause, mistake.fix)) from None
    except yaml.YAMLError as error:
        raise PlanError(_syntax_problem(path, text, error)) from None


def text_of(path: Path) -> tuple[str, str]:
    """Return the file's text and its encoding."""

    def refuse(cause: str, fix: str, line: int | None = None) -> PlanError:
        return PlanError(Problem(str(path), line, cause, fix))

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise refuse(f"The plan cannot be read: {error.strerror}.", "Check the path.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise refuse("The file is larger than 1 MB, the limit for a plan.", "Check that it is the right file.")
    try:
        return raw.decode(encoding := json.detect_encoding(raw)), encoding
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise refuse("The file is neither UTF-8 nor UTF-16 text.", "Save it as UTF-8.", line) from None


def _syntax_problem(path: Path, text: str, error: yaml.YAMLError) -> Problem:
    # The error's own text may quote the line, and with it a secret.
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        return Problem(str(path), line, "The file holds a control character.", "Remove it.")
    lines = text.splitlines()
    line = min(error.problem_mark.line + 1, len(lines))
    cause = f"This is not valid YAML: {error.problem}"
    if error.context_mark is not None and error.context_mark.line + 1 < line:
        cause += f" ({error.context}, begun on line {error.context_mark.line + 1})"
    indent = lines[line - 1].removesuffix(lines[line - 1].lstrip())
    if indent.strip(" "):
        return Problem(str(path), line, f"{cause}.", "Indent with plain spaces, not tabs or no-break spaces.")
    if lines[line - 1].startswith("```"):
        return Problem(str(path), line, "This is a Markdown fence, not YAML.", "Remove it, and the closing one.")
    if pasted := [number for number, each in enumerate(lines[:line], 1) if re.match("[^#]*[:-]\xa0", each)]:
        return Problem(str(path), pasted[0], "YAML does not take a no-break space for a space.", "Type a plain one.")
    return Problem(str(path), line, f"{cause}.", "Check the indentation, brackets and quotes here and just above.")


class _Reader:
    def __init__(self, events: Iterator[yaml.Event], variables: Variables) -> None:
        self._events = events
        self._variables = variables
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self.line = 1

    def document(self) -> Node:
        documents = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 1)).value is not None:
                documents.append(node)
        if not documents:
            self.line = 1
            raise Mistake("The plan is empty.", _START)
        self.line = documents[-1].line
        if len(documents) > 1:
            raise Mistake("The file holds more than one YAML document.", "Remove the `---` and merge them.")
        if not isinstance(documents[0].value, dict):
            raise Mistake("A plan is a mapping with `upstreams` and `pipelines`.", _START)
        return documents[0]

    def _next(self) -> yaml.Event:
        event = next(self._events)
        if event.start_mark is not None:
            self.line = event.start_mark.line + 1
        return event

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Mistake(
                    "An alias here has no finished anchor above it.", "Define it first, or put the * in quotes."
                )
            node = self._anchors[event.anchor]
            self._count(node.size, depth + node.depth)
            return node
        self._count(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event)
        else:
            line = self.line
            is_list = isinstance(event, yaml.SequenceStartEvent)
            children = self._items(depth) if is_list else self._entries(depth)
            values = {key: child.value for key, child in children.items()}
            size = 1 + sum(child.size for child in children.values())
            height = 1 + max((child.depth for child in children.values()), default=0)
            node = Node(list(values.values()) if is_list else values, line, children, size, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, values: int, depth: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise Mistake(f"The plan expands to more than {MAX_VALUES:,} values.", "Use fewer nested aliases.")
        if depth > MAX_DEPTH:
            raise Mistake(f"The plan is nested more than {MAX_DEPTH} levels deep.", "Flatten it.")

    def _scalar(self, event: yaml.ScalarEvent) -> Node:
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise Mistake("A YAML tag means nothing here.", "For variables, write ${NAME}; or put the ! in quotes.")
        text = self._variables.fill(event.value)
        size = 1 + len(text) // 100  # a long text counts for more, since each alias repeats it
        if event.style or event.tag == "tag:yaml.org,2002:str":
            return Node(text, self.line, size=size)
        return Node(None if event.value in _NULLS else Unquoted(text), self.line, size=size, is_blank=not text)

    def _items(self, depth: int) -> dict[str | int, Node]:
        items: dict[str | int, Node] = {}
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            items[len(items)] = self._node(event, depth + 1)
        return items

    def _entries(self, depth: int) -> dict[str | int, Node]:
        own: dict[str | int, Node] = {}
        merged: dict[str | int, Node] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            line, key = self.line, self._node(event, depth + 1).value
            if not isinstance(key, str):
                raise Mistake("A key must be a name.", "Check the colons and braces on this line.")
            if key in own:
                raise Mistake(f"The key {key!r} is already set on line {own[key].line}.", "Remove one of the two.")
            node = self._node(self._next(), depth + 1)
            if key != "<<":
                own[str(key)] = replace(node, line=line)
                continue
            for base in node.children.values() if isinstance(node.value, list) else [node]:
                if not isinstance(base.value, dict):
                    raise Mistake("`<<` merges only mappings.", "Point it at the anchor of a mapping.")
                merged = base.children | merged
        return merged | own
