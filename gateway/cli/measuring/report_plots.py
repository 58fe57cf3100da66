"""The plots of a report's page. matplotlib is an extra."""

import io
import warnings
from typing import cast

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gateway.analysis.critical_path import PARTS
from gateway.analysis.distribution import Distribution
from gateway.analysis.report import Figures
from gateway.analysis.summary import PipelineSummary
from gateway.cli.measuring.report_page import Drawing
from gateway.cli.output import printable

# Text stays text, in the reader's own fonts; and a $ in a name is not mathematics.
matplotlib.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})

_COLOURS = dict(zip(PARTS, ("#999999", "#d55e00", "#e69f00", "#0072b2", "#56b4e9"), strict=True))
_TICKS = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999}
_MAX_ROWS = 30
_METADATA = ("Date", "Creator", "Type", "Format")


def tails(measured: PipelineSummary, before: PipelineSummary | None, budget_ms: float) -> Drawing:
    axes = _axes(3.6, "Time by percentile")
    for name, stage in list(measured.stages.items())[:10]:
        _curve(axes, stage.elapsed, _name(name), linewidth=1.2)
    _curve(axes, measured.elapsed, "end to end", color="black", linewidth=2)
    if before is not None:
        _curve(axes, before.elapsed, "end to end, baseline", color="black", linestyle=":")
    axes.axhline(budget_ms, color="#b3151f", linestyle="--", linewidth=1, label="budget")
    axes.set(xscale="log", yscale="log", ylabel="ms")
    axes.set_xticks([1 / (1 - share) for share in _TICKS.values()], list(_TICKS))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.minorticks_off()
    axes.grid(color="#e5e9ed")
    return _drawn(axes)


def _curve(axes: Axes, times: Distribution, label: str, **style: object) -> None:
    if times:
        rarities = numpy.geomspace(1.1, min(max(len(times), 2), 1000), 30)
        times_ms = [max(times.percentile(1 - 1 / rarity), 0.1) for rarity in rarities]
        axes.plot(rarities, times_ms, label=label, **style)  # type: ignore[arg-type]


def critical_path(slow: Figures) -> Drawing:
    rows = slow["critical_path"][:_MAX_ROWS]
    axes = _bars("Where the slow runs' time went", [(row["stage"], 0, row["parts_ms"]) for row in rows])
    axes.plot([row["usual_ms"] for row in rows], range(len(rows)), "k|", markersize=16, label="in other runs")
    return _drawn(axes)


def waterfall(run: Figures) -> Drawing:
    calls = [(call["stage"], call["start_ms"], call["parts_ms"]) for call in run["calls"][:_MAX_ROWS]]
    axes = _bars(f"Run {_name(run['id'])}", calls)
    axes.axvline(run["had_ms"], color="#b3151f", linestyle="--", linewidth=1, label="deadline")
    return _drawn(axes)


def _bars(title: str, rows: list[tuple[str, float, dict[str, float]]]) -> Axes:
    axes, starts_ms = _axes(1 + 0.3 * len(rows), title), numpy.array([start_ms for _, start_ms, _ in rows], float)
    for part, colour in _COLOURS.items():
        if (widths_ms := numpy.array([parts_ms.get(part, 0) for *_, parts_ms in rows])).max() >= 0.5:
            axes.barh(range(len(rows)), widths_ms, 0.6, starts_ms.copy(), color=colour, label=part.replace("_", " "))
            starts_ms += widths_ms
    axes.set_yticks(range(len(rows)), [_name(name) for name, *_ in rows])
    axes.use_sticky_edges = False
    axes.set(xlabel="ms", ylim=(len(rows) - 0.5, -0.5))
    return axes


def _name(text: str) -> str:
    return printable(text)[:64]


def _axes(height: float, title: str) -> Axes:
    axes = Figure((9, height), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _drawn(axes: Axes) -> Drawing:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that only its own font lacks
        cast(Figure, axes.figure).savefig(text, format="svg", metadata=dict.fromkeys(_METADATA))
    return Drawing(text.getvalue()[text.getvalue().index("<svg") :])
