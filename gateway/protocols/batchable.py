"""Requests that can be joined into one, and whose answer can be taken apart again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from gateway.core.call import Call
from gateway.core.reply import Reply


class Batchable(ABC):
    def __init__(self, call: Call, options: object, size: int) -> None:
        self.call = call
        self.options = options  # all of its body but the inputs; it is JSON
        self.size = size

    @classmethod
    @abstractmethod
    def joined(cls, members: Sequence[Self]) -> Call:
        """The first one's call, with all of their inputs."""

    @classmethod
    @abstractmethod
    def split(cls, members: Sequence[Self], reply: Reply) -> list[Reply]:
        """Raises one of MALFORMED unless the answer has exactly one result for each input."""
