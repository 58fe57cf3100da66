"""Figures as Markdown tables, ready for the docs."""

from collections.abc import Iterable, Sequence
from statistics import median


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.1f}" if abs(value) >= 2 else f"{value:.2f}"


def spread(values: Sequence[float]) -> str:
    """The median of the repeats, and their range."""
    least, most = number(min(values)), number(max(values))
    return number(median(values)) + f" ({least} to {most})" * (least != most)


def show(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = (f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def against(figure: str, values: Sequence[float], most: float) -> list[str]:
    """A row of the table of targets."""
    return [figure, spread(values), f"{most:.3g}", "met" if median(values) <= most else "**missed**"]


def show_targets(*rows: list[str]) -> None:
    show("Targets", ["", "measured", "at most", ""], rows)
