"""What became of a set of runs, as a table and a plot. To cut everything is to be always on time, so all count."""

from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import tables
from gateway.lab.traffic import Asked
from gateway.runs.result import Result
from gateway.telemetry.percentile import percentile

PLOT = Path(__file__).parents[1] / "docs" / "outcomes.png"

_COLOURS = {"whole": "#1b7f5c", "shortened": "#8fd0b4", "late": "#e8a33d", "failed": "#a8323e"}
_HEADINGS = ("on time, %", "whole, %", "shortened, %", "late, %", "failed, %", "tokens on time", "p99, ms")


class Score(NamedTuple):
    on_time: float
    whole: float
    shortened: float
    late: float
    failed: float
    tokens: float
    p99_ms: float
    extra_load: float


def of(runs: list[Asked], budget_s: float, extra_load: float) -> Score:
    """`extra_load` is the requests that servers got, over the calls that were made, less one."""
    answered = [run for run in runs if run.result is not Result.FAILED]
    on_time = [run for run in answered if run.elapsed_s <= budget_s]
    whole = sum(run.result is Result.WHOLE for run in on_time)
    counts = len(on_time), whole, len(on_time) - whole, len(answered) - len(on_time), len(runs) - len(answered)
    p99_ms = percentile([run.elapsed_s * 1000 for run in runs], 0.99)
    shares = (100 * count / len(runs) for count in counts)
    return Score._make([*shares, sum(run.tokens for run in on_time), p99_ms, 100 * extra_load])


def show(title: str, by_setup: dict[str, list[Score]]) -> None:
    rows = ([name, *map(tables.spread, zip(*repeats, strict=True))] for name, repeats in by_setup.items())
    tables.show(title, ["", *_HEADINGS, "extra load, %"], rows)


def plot(by_scene: dict[str, dict[str, list[Score]]]) -> None:
    figure = Figure((11, 2.9), layout="constrained")
    for axes, (scene, by_setup) in zip(figure.subplots(1, len(by_scene), sharey=True), by_scene.items(), strict=True):
        starts = [0.0] * len(by_setup)
        for part, colour in _COLOURS.items():
            shares = [mean(getattr(score, part) for score in repeats) for repeats in by_setup.values()]
            bars = axes.barh(list(by_setup), shares, left=starts, color=colour, label=part)
            ink = "white" if part in ("whole", "failed") else "black"
            axes.bar_label(bars, [f"{each:.0f}" * (each >= 8) for each in shares], label_type="center", color=ink)
            starts = [start + share for start, share in zip(starts, shares, strict=True)]
        axes.set(title=scene, xlim=(0, 100), ylim=(len(by_setup) - 0.5, -0.5), xlabel="% of runs")
        axes.spines[:].set_visible(False)
    labels = ["whole and on time", "shortened and on time", "late", "failed"]
    figure.legend(
        figure.axes[0].get_legend_handles_labels()[0],
        labels,
        loc="outside lower center",
        ncols=len(labels),
        frameon=False,
    )
    figure.savefig(PLOT, dpi=110)
    print(f"\nThe plot is in {PLOT}.")
