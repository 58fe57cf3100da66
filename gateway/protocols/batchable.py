"""Requests that can be joined into one, and whose answer can be taken apart again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from gateway.core import Reply, Request


class Batchable(ABC):
    def __init__(self, request: Request, options: object, size: int) -> None:
        self.request = request
        self.options = options  # all of its body but the inputs; it is JSON
        self.size = size

    @classmethod
    @abstractmethod
    def joined(cls, members: Sequence[Self]) -> Request:
        """Return the first member's request, with the inputs of all members."""

    @classmethod
    @abstractmethod
    def split(cls, members: Sequence[Self], reply: Reply) -> list[Reply]:
        """Split a batch's reply into one for each member. Raises one of MALFORMED unless each input has one result."""
