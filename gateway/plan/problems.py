"""Mistakes in a plan, each with its place, its cause and its fix."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

REMOVE = "Remove it."

Location = tuple[str | int, ...]
Ineffective = tuple[str, str, str]  # a key, which may have a dot; why it has no effect; and the fix


class Finding(NamedTuple):
    """Something to say about the part of the plan at `location`, whose line is not known yet."""

    location: Location
    cause: str
    fix: str


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    cause: str
    fix: str

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{place}: {self.cause} {self.fix}"


class PlanError(Exception):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


class Mistake(ValueError):
    """Raised by a validator, which knows the cause and the fix but not the place."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause, self.fix = cause, fix


def no_effect(at: Location, subject: str, keys: Iterable[Ineffective]) -> list[Finding]:
    """Return a warning for each key of the block at `at` that has no effect."""
    return [
        Finding((*at, *key.split(".")), f"`{key}` has no effect on {subject}: {why}.", fix) for key, why, fix in keys
    ]


def suggest(word: str, known: Iterable[str]) -> str:
    names = {name.lower(): name for name in known}
    if not names:
        return "There is none to choose from."
    lowered = word.lower()[:100]
    close = difflib.get_close_matches(lowered, names, n=1) or [name for name in names if name.startswith(lowered + "_")]
    return f"Did you mean {names[close[0]]!r}?" if close else f"Use one of: {', '.join(names.values())}."


def show_ms(milliseconds: float) -> str:
    return f"{milliseconds:.3f}".rstrip("0").rstrip(".") + " ms"
