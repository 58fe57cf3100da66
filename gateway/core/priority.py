"""A call's priority, which orders queues and load shedding."""

from enum import IntEnum


class Priority(IntEnum):
    """Lower goes first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2

    @property
    def word(self) -> str:
        return self.name.lower()


PRIORITIES = {priority.word: priority for priority in Priority}
