"""The few kinds of panel that the dashboards are made of. `empty` is what one says when it has no data."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from grafana_foundation_sdk.builders import bargauge, common, heatmap, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.builders import table as table_panel
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana import colors
from grafana.colors import State

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
# Bounds the cost of a graph, however wide the screen.
MAX_POINTS = 240

Panel = bargauge.Panel | heatmap.Panel | stat.Panel | statetimeline.Panel | table_panel.Panel | timeseries.Panel
_P = TypeVar("_P", bargauge.Panel, heatmap.Panel, stat.Panel, statetimeline.Panel, table_panel.Panel, timeseries.Panel)


class Column(NamedTuple):
    """A table's column: the label `source`, or the value of the query `source` when it has a `unit`."""

    title: str
    source: str
    unit: str = ""
    width: int = 0
    link: str = ""
    states: Mapping[str, State] = {}


def graph(
    title: str,
    description: str,
    lines: Mapping[str, str],
    *,
    unit: str,
    empty: str,
    axis: Literal["from zero", "fitted", "log"] = "from zero",
    stacked: bool = False,
    line_colors: Mapping[str, str] = {},
) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    panel = _panel(timeseries.Panel(), title, description, unit, empty, [_over_time(*line) for line in lines.items()])
    panel.color_scheme(build.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    panel.line_width(2).show_points(options.VisibilityMode.NEVER).legend(_legend())
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    if axis == "from zero":
        panel.min(0)
    elif axis == "log":
        panel.scale_distribution(common.ScaleDistributionConfig().type(options.ScaleDistribution.LOG).log(10))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL).group("A")).fill_opacity(80)
        panel.line_width(0).line_interpolation(options.LineInterpolation.STEP_AFTER)
    if "GPU {{gpu}}" in lines:
        line_colors = {**{f"GPU {index}": color for index, color in enumerate(colors.GPU_LINES)}, **line_colors}
    for name, color in line_colors.items():
        panel.override_by_name(name, _properties({"color": {"mode": "fixed", "fixedColor": color}}))
    return panel


def number(
    title: str, description: str, query: str, *, unit: str, empty: str, bad_from: float | None = None
) -> stat.Panel:
    panel = _stat(title, description, _now("", query), unit, empty).text_mode(options.BigValueTextMode.VALUE)
    steps = [model.Threshold(color="text")]
    if bad_from is not None:
        steps.append(model.Threshold(value=bad_from, color=colors.BAD))
    panel.color_scheme(build.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
    return panel.thresholds(build.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))


def sentence(title: str, description: str, query: str, *, empty: str, states: Mapping[str, State] = {}) -> stat.Panel:
    """Shows the label `text` of each series, on the colour of the state that its value stands for."""
    # A panel that shows names stays blank with no series, whatever its "no value" text is.
    unknown = states["unknown"].code if states else 0
    query = f'{query}\nor on () label_replace(vector({unknown}), "text", "{empty}", "", "")'
    panel = _stat(title, description, _now("{{text}}", query), "none", empty).text_mode(options.BigValueTextMode.NAME)
    panel.orientation(options.VizOrientation.HORIZONTAL).color_scheme(_fixed("text"))
    return panel.mappings(_mappings(states)).color_mode(options.BigValueColorMode.BACKGROUND_SOLID) if states else panel


def bars(title: str, description: str, legend: str, query: str, *, unit: str, empty: str, color: str) -> bargauge.Panel:
    panel = _panel(bargauge.Panel(), title, description, unit, empty, [_now(legend, query)])
    panel.reduce_options(_last_value()).orientation(options.VizOrientation.HORIZONTAL).min(0)
    panel.display_mode(options.BarGaugeDisplayMode.BASIC).value_mode(options.BarGaugeValueMode.TEXT)
    panel.name_placement(options.BarGaugeNamePlacement.LEFT).sizing(options.BarGaugeSizing.MANUAL).max_viz_height(28)
    return panel.text(common.VizTextDisplayOptions().title_size(14).value_size(16)).color_scheme(_fixed(color))


def timeline(
    title: str, description: str, legend: str, query: str, *, states: Mapping[str, State], empty: str
) -> statetimeline.Panel:
    panel = _panel(statetimeline.Panel(), title, description, "none", empty, [_over_time(legend, query)])
    panel.mappings(_mappings(states)).color_scheme(_fixed(colors.UNKNOWN)).fill_opacity(100).legend(_legend())
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.SINGLE).sort(options.SortOrder.NONE))
    return panel.merge_values(True).show_value(options.VisibilityMode.AUTO).disable_pagination()


def buckets(title: str, description: str, query: str, *, unit: str, empty: str) -> heatmap.Panel:
    target = _over_time("{{le}}", query).format(PromQueryFormat.HEATMAP)
    panel = _panel(heatmap.Panel(), title, description, "ops", empty, [target])
    scheme = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis").steps(64)
    panel.color(scheme.exponent(0.5).fill(colors.GOOD))
    return panel.calculate(False).y_axis(heatmap.YAxisConfig().unit(unit)).cell_gap(0)


def table(
    title: str, description: str, columns: Sequence[Column], *, empty: str, sort_by: str = "", rows: str = ""
) -> table_panel.Panel:
    """One row for each set of labels. `rows` is the query of a table that shows labels alone."""
    values = [column for column in columns if column.unit]
    queries = [_now("", query).format(PromQueryFormat.TABLE) for query in [c.source for c in values] or [rows]]
    panel = _panel(table_panel.Panel(), title, description, "none", empty, queries)
    fields = {column.title: column.source for column in columns}
    for position, column in enumerate(values):
        fields[column.title] = f"Value #{_ref_id(position)}" if len(values) > 1 else "Value"
    if len(values) > 1:
        panel.with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
    layout = {
        "excludeByName": {"Time": True} if values else {"Time": True, "Value": True},
        "indexByName": {field: position for position, field in enumerate(fields.values())},
        "renameByName": {},
    }
    panel.with_transformation(model.DataTransformerConfig(id_val="organize", options=layout))
    for column in columns:
        panel.override_by_name(fields[column.title], _column_properties(column))
    if sort_by:
        panel.sort_by([common.TableSortByFieldState().display_name(sort_by).desc(True)])
    return panel.cell_height(options.TableCellHeight.SM).align(options.FieldTextAlignment.LEFT).min_width(70)


def _column_properties(column: Column) -> list[model.DynamicConfigValue]:
    # Without a noValue of its own, each empty cell would repeat the table's. A link carries a label's cell as it is
    # shown, so there an empty one must stay empty, and the unit "string" keeps 007 from becoming 7.
    properties: dict[str, Any] = {"displayName": column.title, "noValue": "-" if column.unit else ""}
    properties["unit"] = column.unit or "string"
    if column.width:
        properties["custom.width"] = column.width
    if column.link:
        properties["links"] = [{"title": f"Open this {column.title.lower()}", "url": column.link}]
    if column.states:
        properties["mappings"] = _mappings(column.states, by_code=bool(column.unit))
        properties["custom.cellOptions"] = {"type": "color-background", "mode": "basic"}
    return _properties(properties)


def _panel(
    panel: _P, title: str, description: str, unit: str, empty: str, queries: Sequence[prometheus.Dataquery]
) -> _P:
    for position, query in enumerate(queries):
        panel.with_target(query.ref_id(_ref_id(position)).datasource(DATASOURCE))
    panel.title(title).description(description).datasource(DATASOURCE).max_data_points(MAX_POINTS)
    return panel.unit(unit).no_value(empty)


def _stat(title: str, description: str, query: prometheus.Dataquery, unit: str, empty: str) -> stat.Panel:
    panel = _panel(stat.Panel(), title, description, unit, empty, [query])
    return panel.reduce_options(_last_value()).graph_mode(options.BigValueGraphMode.NONE)


def _ref_id(position: int) -> str:
    return chr(ord("A") + position)


def _now(legend: str, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(query).legend_format(legend or "__auto").instant()


def _over_time(legend: str, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(query).legend_format(legend).range()


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def _legend() -> common.VizLegendOptions:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    return legend.placement(options.LegendPlacement.BOTTOM)


def _fixed(color: str) -> build.FieldColor:
    return build.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(color)


def _mappings(states: Mapping[str, State], by_code: bool = True) -> list[model.ValueMapping]:
    results = {
        str(state.code) if by_code else name: model.ValueMappingResult(text=name, color=state.color, index=state.code)
        for name, state in states.items()
    }
    return [model.ValueMap(options=results)]


def _properties(properties: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(id_val=name, value=value) for name, value in properties.items()]
