"""What the dashboards share around their panels: variables, links and the grid."""

from collections.abc import Sequence
from typing import NamedTuple

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import dashboard as model

from grafana.panels import DATASOURCE, Column, Panel

CLUSTER = 'cluster=~"$cluster"'
_TITLES = {
    "nccl-fleet": "Fleet",
    "nccl-job": "Job",
    "nccl-node": "Node and GPU",
    "nccl-goodput": "Goodput",
    "nccl-exporter": "Exporter",
}


class Line(NamedTuple):
    """Panels side by side, each with its width out of 24."""

    height: int
    panels: Sequence[tuple[int, Panel]]


def link_from_row(uid: str, *labels: str) -> str:
    """Opens a dashboard on the labels of a table's row."""
    values = "".join(f"&var-{label}=${{__data.fields.{label}:percentencode}}" for label in labels)
    return f"/d/{uid}?${{__url_time_range}}&${{datasource:queryparam}}&${{cluster:queryparam}}{values}"


NODE_COLUMN = Column("Node", "node", link=link_from_row("nccl-node", "node"))
JOB_COLUMN = Column("Job", "training_job", link=link_from_row("nccl-job", "training_namespace", "training_job"))
UUID_COLUMN = Column("GPU UUID", "uuid", width=380)
NAMESPACE_COLUMN = Column("Namespace", "training_namespace")


def one_of(name: str, label: str, query: str) -> build.QueryVariable:
    """A variable to match with `=`."""
    variable = build.QueryVariable(name).label(label).datasource(DATASOURCE).query(query)
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.NATURAL_ASC)


def any_of(name: str, label: str, query: str, all_value: str | None = ".*") -> build.QueryVariable:
    """A variable to match with `=~`. With no `all_value`, All means the values that its query gave."""
    variable = one_of(name, label, query).multi(True).include_all(True)
    variable.current(model.VariableOption(text="All", value="$__all"))
    return variable.all_value(all_value) if all_value else variable


def annotation(name: str, query: str, color: str, *, value_is_time: bool) -> build.AnnotationQuery:
    marks = build.AnnotationQuery().name(name).title_format(name).datasource(DATASOURCE).enable(True)
    return marks.expr(query).icon_color(color).use_value_for_time(value_is_time)


def dashboard(
    uid: str,
    description: str,
    variables: Sequence[build.QueryVariable],
    layout: Sequence[str | Line],
    annotations: Sequence[build.AnnotationQuery] = (),
    since: str = "1h",
    refresh: str = "30s",
) -> model.Dashboard:
    """A string in `layout` is the heading of a row."""
    page = build.Dashboard(f"NCCL / {_TITLES[uid]}").uid(uid).description(description).tags(["nccl-exporter"])
    page.readonly().refresh(refresh).time(f"now-{since}", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    page.with_variable(build.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for variable in (any_of("cluster", "Cluster", "label_values(nccl_exporter_build_info, cluster)"), *variables):
        page.with_variable(variable)
    for other, title in _TITLES.items():
        if other != uid:
            url = f"/d/{other}?${{datasource:queryparam}}&${{cluster:queryparam}}"
            link = build.DashboardLink(title).type(model.DashboardLinkType.LINK).icon("dashboard")
            page.link(link.url(url).keep_time(True))
    for marks in annotations:
        page.annotation(marks)
    for part in layout:
        if isinstance(part, str):
            page.with_row(build.Row(part))
        else:
            for width, panel in part.panels:
                page.with_panel(panel.span(width).height(part.height))
    built = page.build()
    for position, placed in enumerate(built.panels or (), start=1):
        placed.id_val = position
    return built
