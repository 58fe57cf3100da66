"""What is known of each replica, for as long as it is in a pool or a call is still on it."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from gateway.core import Replica

T = TypeVar("T")


class PerReplica(WeakKeyDictionary[Replica, T]):
    def __init__(self, at_first: Callable[[], T]) -> None:
        super().__init__()
        self._at_first = at_first

    def __getitem__(self, replica: Replica) -> T:
        try:
            return super().__getitem__(replica)
        except KeyError:
            return self.setdefault(replica, self._at_first())
