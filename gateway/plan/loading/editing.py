"""Sets times in a plan's text, and leaves every other byte as it is: comments, variables, spacing and line ends."""

import re
from collections import Counter
from collections.abc import Mapping

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from gateway.plan.loading.variables import REFERENCE

_MASK = "\U000f0000"
_NESTED = ("tokens", "ms_per_token", "ttft_ms", "breaker", "slow_ms", "min_calls")  # each block, then its own keys
_ORDER = ("name", "upstream", "budget_ms", "min_ms", "max_ms", *_NESTED)  # in which added keys are written


class PlanText:
    def __init__(self, text: str) -> None:
        """`text` must be a valid plan."""
        self.text = text
        self._newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
        self._parse()

    def _parse(self) -> None:
        masked = REFERENCE.sub(lambda found: _MASK * len(found[0]), self.text)
        self._root = next(node for node in yaml.compose_all(masked, yaml.SafeLoader) if isinstance(node, MappingNode))
        self._uses: Counter[int] = Counter()
        unvisited: list[Node] = [self._root]
        while unvisited:
            self._uses[id(node := unvisited.pop())] += 1
            if isinstance(node, MappingNode):
                unvisited += [part for pair in node.value for part in pair]
            elif isinstance(node, SequenceNode):
                unvisited += node.value

    def can_set(self, pipeline: str, position: int, key: str) -> bool:
        """Return whether a key, which may have a dot, can be set: not if a variable gives it or an anchor shares it."""
        if (node := self._stage(pipeline, position)) is None:
            return False
        for part in key.split("."):
            if self._uses[id(node)] > 1 or (isinstance(node, ScalarNode) and _MASK in node.value):
                return False
            if (own := _value(node, part)) is None:
                inherited = _value(node, part, merged=True)
                return inherited is None or (isinstance(inherited, ScalarNode) and _MASK not in inherited.value)
            node = own
        return isinstance(node, ScalarNode) and self._uses[id(node)] == 1 and _MASK not in node.value

    def set(self, pipeline: str, position: int, times_ms: Mapping[str, float]) -> None:
        for key, time_ms in times_ms.items():
            stage, number = self._stage(pipeline, position), f"{time_ms:.10g}"
            assert stage is not None
            block, _, inner = key.partition(".")
            if inner and isinstance(nested := _value(stage, block), MappingNode):
                self._put(nested, inner, number)
            else:
                self._put(stage, block, f"{{{self._as_key(inner)}: {number}}}" if inner else number)

    def _stage(self, pipeline: str, position: int) -> Node | None:
        pipelines = _value(self._root, "pipelines", merged=True)
        stages = _value(_value(pipelines, pipeline, merged=True), "stages", merged=True)
        return stages.value[position] if isinstance(stages, SequenceNode) else None

    def _as_key(self, key: str) -> str:
        is_json = self._root.flow_style and self._root.value[0][0].style == '"'
        return f'"{key}"' if is_json else key

    def _put(self, block: Node, key: str, value: str) -> None:
        if (node := _value(block, key)) is not None:
            start, end, text = node.start_mark.index, node.end_mark.index, value
            text = f" {text}" if start == end else text  # the key had no value
            if tail := re.match(r"( +)#", self.text[end:]):  # a comment stays in its column
                text += " " * max(len(tail[1]) + (end - start) - len(text), min(len(tail[1]), 2))
                end += len(tail[1])
        else:
            start, text = self._addition(block, key, f"{self._as_key(key)}: {value}")
            end = start
        self.text = self.text[:start] + text + self.text[end:]
        self._parse()

    def _addition(self, block: Node, key: str, entry: str) -> tuple[int, str]:
        """Return where to insert a new entry, and its text. It goes after the key that it usually follows, or first."""
        assert isinstance(block, MappingNode)
        earlier = [
            (_ORDER.index(name.value), value)
            for name, value in block.value
            if name.value in _ORDER[: _ORDER.index(key)]
            and isinstance(value, ScalarNode)
            and self._uses[id(value)] == 1
        ]
        after = max(earlier, key=lambda pair: pair[0])[1] if earlier else None
        if not block.value:
            return block.end_mark.index - 1, entry
        first = block.value[0][0].start_mark
        if block.flow_style:
            return (first.index, f"{entry}, ") if after is None else (after.end_mark.index, f", {entry}")
        indent = self._newline + " " * first.column
        if after is None or after.style in ("|", ">"):
            return first.index, entry + indent
        line_end = re.compile(r"\r|\n|\Z").search(self.text, after.end_mark.index)
        assert line_end is not None
        return line_end.start(), indent + entry


def _value(block: Node | None, key: str, *, merged: bool = False) -> Node | None:
    if not isinstance(block, MappingNode):
        return None
    found: dict[str, Node] = {name.value: value for name, value in block.value}
    if key in found or not merged or "<<" not in found:
        return found.get(key)
    bases = found["<<"].value if isinstance(found["<<"], SequenceNode) else [found["<<"]]
    return next(filter(None, (_value(base, key, merged=True) for base in bases)), None)
