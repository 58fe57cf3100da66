"""Carries state from one plan to the next."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Registry:
    def __init__(self, earlier: "Registry | None" = None) -> None:
        self._earlier = {} if earlier is None else earlier._objects
        self._objects: dict[Hashable, Any] = {}
        self._asked: Counter[Hashable] = Counter()

    def of(self, make: Callable[..., T], *arguments: object, about: Hashable = None) -> T:
        """What the earlier plan made in the same way and about the same thing, or else `make(*arguments)`."""
        self._asked[call := (make, arguments, about)] += 1  # a stage may reach one upstream twice
        key = call, self._asked[call]
        made: T = self._earlier[key] if key in self._earlier else make(*arguments)
        self._objects[key] = made
        return made

    def forget_the_rest(self) -> None:
        self._earlier = {}
