"""What the dashboards share: their variables, their links to one another and their rows."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from dashboards.panels import SOURCE, Panel
from dashboards.promql import PIPELINE

_TAG = "latency-budget-gateway"
_TITLES = {"gateway-budgets": "Budgets", "gateway-stage": "Stage", "gateway-model-servers": "Model servers"}


def address_of(uid: str) -> str:
    return f"/d/{uid}?${{datasource:queryparam}}&${{pipeline:queryparam}}"


def variable(name: str, label: str, series: str, key: str, *, many: bool) -> dashboard.QueryVariable:
    built = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(f"label_values({series}, {key})")
    built.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.ALPHABETICAL_ASC)
    if many:
        built.multi(True).include_all(True).all_value(".*").current(model.VariableOption(True, ["All"], ["$__all"]))
    return built


def board(
    uid: str,
    about: str,
    rows: Mapping[str, Sequence[Panel]],
    *,
    many_stages: bool = True,
    variables: Sequence[dashboard.QueryVariable] = (),
) -> model.Dashboard:
    built = dashboard.Dashboard(f"Gateway: {_TITLES[uid]}").uid(uid).description(about).tags([_TAG]).editable()
    built.time("now-15m", "now").refresh("10s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    for other, name in _TITLES.items():
        if other != uid:  # the stage is left out, since one of them takes only one
            link = dashboard.DashboardLink(name).type(model.DashboardLinkType.LINK).icon("dashboard").keep_time(True)
            built.link(link.url(address_of(other)))
    built.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    built.with_variable(variable("pipeline", "Pipeline", "gateway_pipeline_budget_seconds", "pipeline", many=False))
    built.with_variable(variable("stage", "Stage", f"gateway_stage_info{{{PIPELINE}}}", "stage", many=many_stages))
    for each in variables:
        built.with_variable(each)
    for heading, panels in rows.items():
        built.with_row(dashboard.Row(heading))
        for panel in panels:
            built.with_panel(panel)
    whole = built.build()
    for number, part in enumerate(whole.panels or [], 1):
        part.id_val = number
    return whole
