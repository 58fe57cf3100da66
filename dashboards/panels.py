"""The kinds of panel. Each takes a title, a description, a unit, thresholds and its queries."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    statetimeline,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = timeseries.Panel | stat.Panel | bargauge.Panel | heatmap.Panel | statetimeline.Panel
AnyPanel = TypeVar("AnyPanel", bound=Panel)

SOURCE = model.DataSourceRef("prometheus", "${datasource}")
SECONDS, SHARE, PER_SECOND, COUNT = "s", "percentunit", "cps", "short"


class Levels(NamedTuple):
    lowest: str
    above: tuple[tuple[float, str], ...] = ()


NEUTRAL = Levels("text")
BUDGET_USE = Levels("green", ((0.4, "yellow"), (0.85, "red")))


class Query(NamedTuple):
    expression: str
    legend: str
    colour: str | None = None
    is_limit: bool = False  # a budget or a target, drawn as a dashed line
    has_exemplars: bool = False


def graph(
    title: str,
    about: str,
    unit: str,
    queries: Sequence[Query],
    levels: Levels = NEUTRAL,
    *,
    width: int = 12,
    stacked: bool = False,
    empty: str = "No calls",
) -> timeseries.Panel:
    panel = _described(timeseries.Panel(), title, about, unit, levels, width, 8).no_value(empty)
    panel.targets([_target(position, query).range() for position, query in enumerate(queries)])
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(common.VizLegendOptions().show_legend(True).calcs([]).placement(options.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    panel.min(0).line_width(1 if stacked else 2).show_points(options.VisibilityMode.AUTO)
    if levels.above:
        panel.thresholds_style(common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.DASHED))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL).group("A")).fill_opacity(60)
    for position, query in enumerate(queries):
        style: dict[str, object] = {"color": {"mode": "fixed", "fixedColor": query.colour}} if query.colour else {}
        if query.is_limit:
            style["custom.lineStyle"] = {"fill": "dash", "dash": [10, 10]}
            style |= {"custom.lineWidth": 1, "custom.fillOpacity": 0, "custom.stacking": {"mode": "none", "group": "A"}}
        if style:
            panel.override_by_query(_letter(position), [model.DynamicConfigValue(*pair) for pair in style.items()])
    return panel


def tile(
    title: str, about: str, unit: str, queries: Sequence[Query], levels: Levels, *, width: int, empty: str
) -> stat.Panel:
    panel = _current(_described(stat.Panel(), title, about, unit, levels, width, 5), queries, empty)
    names = options.BigValueTextMode.VALUE_AND_NAME if len(queries) > 1 else options.BigValueTextMode.VALUE
    panel.graph_mode(options.BigValueGraphMode.NONE).text_mode(names).reduce_options(_last_value())
    for position, query in enumerate(queries):
        if query.colour:
            colour = model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": query.colour})
            panel.override_by_query(_letter(position), [colour])
    return panel


def bars(
    title: str, about: str, queries: Sequence[Query], levels: Levels, *, label: str, width: int, height: int, empty: str
) -> bargauge.Panel:
    """Shares of a limit, one bar for each value of `label`."""
    panel = _current(_described(bargauge.Panel(), title, about, SHARE, levels, width, height), queries, empty)
    panel.display_name(f"${{__field.labels.{label}}}")  # without one, a lone bar loses its name
    panel.orientation(options.VizOrientation.HORIZONTAL).display_mode(options.BarGaugeDisplayMode.BASIC)
    return (
        panel.name_placement(options.BarGaugeNamePlacement.LEFT).min(0).max(1).decimals(0).reduce_options(_last_value())
    )


def heat_map(title: str, about: str, buckets: str) -> heatmap.Panel:
    panel = _described(heatmap.Panel(), title, about, COUNT, NEUTRAL, 12, 8)
    target = _target(0, Query(buckets, "{{le}}", has_exemplars=True)).range().format(PromQueryFormat.HEATMAP)
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").fill("dark-orange")
    panel.calculate(False).color(colours.exponent(0.5).steps(64).reverse(False))
    return panel.y_axis(heatmap.YAxisConfig().unit(SECONDS)).max_data_points(100).with_target(target)


def states(
    title: str, about: str, query: Query, names: Mapping[int, tuple[str, str]], *, empty: str
) -> statetimeline.Panel:
    """`names` gives each value its word and its colour."""
    (_, (_, lowest)), *others = sorted(names.items())
    levels = Levels(lowest, tuple((value, colour) for value, (_, colour) in others))
    panel = _described(statetimeline.Panel(), title, about, COUNT, levels, 8, 8).no_value(empty)
    words = {str(value): model.ValueMappingResult(word, colour) for value, (word, colour) in names.items()}
    # Coloured by thresholds, it would show their ranges in place of the words.
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("gray"))
    return (
        panel.mappings([model.ValueMap(words)])
        .merge_values(True)
        .fill_opacity(80)
        .with_target(_target(0, query).range())
    )


def _described(panel: AnyPanel, title: str, about: str, unit: str, levels: Levels, width: int, height: int) -> AnyPanel:
    steps = [model.Threshold(None, levels.lowest), *(model.Threshold(*step) for step in levels.above)]
    panel.title(title).description(about).datasource(SOURCE).unit(unit).span(width).height(height)
    panel.thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    return panel


def _current(panel: AnyPanel, queries: Sequence[Query], empty: str) -> AnyPanel:
    # A quantile of no calls is NaN, which `noValue` does not cover.
    blank = model.DashboardSpecialValueMapOptions(
        model.SpecialValueMatch.NULL_AND_NAN, model.ValueMappingResult(empty, "text")
    )
    panel.no_value(empty).mappings([model.SpecialValueMap(blank)])
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
    panel.targets([_target(position, query).instant() for position, query in enumerate(queries)])
    return panel


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False).fields("")


def _target(position: int, query: Query) -> prometheus.Dataquery:
    target = prometheus.Dataquery().ref_id(_letter(position)).datasource(SOURCE)
    return target.expr(query.expression).legend_format(query.legend).exemplar(query.has_exemplars)


def _letter(position: int) -> str:
    return chr(ord("A") + position)
