"""Owns all that the gateway has learned or holds open, and carries it from one plan to the next."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Owner(NamedTuple):
    """Whose a piece of state is. A part that is empty means that all share it."""

    pipeline: str = ""
    stage: str = ""
    upstream: str = ""  # or a shard, or a pool
    repeat: int = 0  # tells apart the routes of a stage that reaches one upstream twice


class Registry:
    """One plan's state. Until `commit`, nothing that the plan in force uses has been touched."""

    def __init__(self, earlier: "Registry | None" = None) -> None:
        self._earlier = {} if earlier is None else earlier._state
        self._state: dict[tuple[str, Owner, Hashable], Any] = {}
        self._changes: list[Callable[[], None]] = []

    def get(self, name: str, owner: Owner, make: Callable[[], T], resets_on: Hashable = None) -> T:
        """The owner's state of this name. It is the earlier plan's, unless `resets_on` has changed."""
        key = name, owner, resets_on
        if key not in self._state:
            self._state[key] = self._earlier[key] if key in self._earlier else make()
        state: T = self._state[key]
        return state

    def all(self, name: str) -> list[tuple[Owner, Any]]:
        return [(owner, state) for (each, owner, _), state in self._state.items() if each == name]

    def on_commit(self, change: Callable[[], None]) -> None:
        """Defers a change to state that the plan in force may share. It must not fail."""
        self._changes.append(change)

    def commit(self) -> None:
        changes, self._changes, self._earlier = self._changes, [], {}
        for change in changes:
            change()
