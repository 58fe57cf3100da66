"""What is known of the replicas that serve one model, so that a slow or failing model says nothing of another."""

from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

from gateway.core import Replica, Request
from gateway.upstreams.membership import Membership

T = TypeVar("T")
ModelOf = Callable[[Request], str | None]

_MAX_GROUPS = 64  # memory bound


class PerModel(Generic[T]):
    """Models that are on the same replicas share one value, so callers cannot add to them by inventing names."""

    def __init__(self, members: Membership, model_of: ModelOf, make: Callable[[], T]) -> None:
        self._members, self._model_of, self._make, self._of_all = members, model_of, make, make()
        self._groups: LRUCache[tuple[Replica, ...], tuple[str | None, T]] = LRUCache(_MAX_GROUPS)

    def of(self, request: Request) -> T:
        if not self._members.models_differ:
            return self._of_all
        group = tuple(self._members.serving(model := self._model_of(request)))
        if group not in self._groups:
            self._groups[group] = model, self._of_all if len(group) == len(self._members.replicas) else self._make()
        return self._groups[group][1]

    def current(self) -> list[T]:
        """Those that calls can still reach; never none. A group is gone once its model is on other replicas."""
        if not self._members.models_differ:
            return [self._of_all]
        serving, groups = self._members.serving, list(self._groups.items())
        return [value for group, (model, value) in groups if tuple(serving(model)) == group] or [self._make()]
