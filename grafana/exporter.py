"""The Exporter dashboard: whether the other three can be believed."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana import colors, page, panels
from grafana.page import CLUSTER, NODE_COLUMN, Line
from grafana.panels import Column

SCRAPE_JOBS = f'{CLUSTER}, job=~"$job"'
TARGETS = f'{SCRAPE_JOBS}, instance=~"$instance"'
NODES = f'nccl_exporter:node:info{{{CLUSTER}, instance=~"$instance"}}'
EXPORTERS = f"nccl_exporter_build_info{{{TARGETS}}}"
UNREACHABLE = f"up{{{TARGETS}}} == 0 and on (cluster, instance) {NODES}"
COLLECTORS_DOWN = f"nccl_exporter:collector_down:info{{{TARGETS}}}"
NO_EXPORTERS = "No exporters: have Prometheus scrape port 10128"


def build() -> Dashboard:
    return page.dashboard(
        "nccl-exporter",
        "What the exporters cannot see, and what they cost.",
        [
            # All is the listed jobs, because every exporter in Prometheus has `up` and `process_*`.
            page.any_of("job", "Scrape job", f"label_values(nccl_exporter_build_info{{{CLUSTER}}}, job)", None),
            page.any_of(
                "instance", "Exporter", f"label_values(nccl_exporter_build_info{{{SCRAPE_JOBS}}}, instance)", ".+"
            ),
        ],
        [*_health(), *_input(), *_cost()],
    )


def _health() -> list[str | Line]:
    def count(title: str, description: str, query: str) -> panels.Panel:
        query = f"count({query}) or group({EXPORTERS}) * 0"
        return panels.number(title, description, query, unit="none", empty="No exporters", bad_from=1)

    scraped = panels.number(
        "Exporters", "Exporters that answered their last scrape.", f"count({EXPORTERS})", unit="none", empty="None"
    )
    unreachable = count("Unreachable", "Exporters that Prometheus once scraped and now cannot.", UNREACHABLE)
    down = count("Collectors down", "Collectors that should work and do not.", COLLECTORS_DOWN)
    versions = panels.bars(
        "Versions",
        "How many exporters run each version.",
        "{{version}}",
        f"count by (version) ({EXPORTERS})",
        unit="none",
        empty=NO_EXPORTERS,
        color=colors.GOOD,
    )
    blind = f'{COLLECTORS_DOWN} or label_replace(({UNREACHABLE}) + 1, "collector", "all: unreachable", "", "")'
    located = f"({blind}) * on (cluster, instance) group_left (node) {NODES}"
    blind_spots = panels.table(
        "Blind spots",
        "Up to 100 collectors that are down. The exporter's log and `nccl-exporter doctor` on the node say why.",
        [NODE_COLUMN, Column("Collector", "collector"), Column("Exporter", "instance")],
        rows=f"topk(100, group by (node, collector, instance) ({located}))",
        empty="None",
    )
    working = panels.bars(
        "Collectors working",
        "On how many nodes each collector works. One that is switched off everywhere is not listed.",
        "{{collector}}",
        f"sum by (collector) (nccl_exporter_collector_up{{{TARGETS}}})",
        unit="none",
        empty=NO_EXPORTERS,
        color=colors.GOOD,
    )
    history = panels.graph(
        "Collectors down, over time",
        "Nodes on which each collector should have worked and did not.",
        {"{{collector}}": f"count by (collector) ({COLLECTORS_DOWN})"},
        unit="none",
        empty="None in this time range",
    ).decimals(0)
    return [
        Line(4, [(5, scraped), (5, unreachable), (5, down), (9, versions)]),
        Line(9, [(9, blind_spots), (8, working), (7, history)]),
    ]


def _spread(title: str, description: str, query: str, unit: str, empty: str = NO_EXPORTERS) -> panels.Panel:
    return panels.graph(
        title,
        description,
        {"highest": f"max({query})", "median": f"quantile(0.5, {query})"},
        unit=unit,
        empty=empty,
        line_colors={"highest": colors.CAUTION, "median": colors.GOOD},
    )


def _input() -> list[str | Line]:
    needs_logs = "Needs the logs collector: set --logs"
    unread = _spread(
        "Unread log bytes",
        "Written to logs and not yet read. While it stays high, timeouts and failures are seen late.",
        f"nccl_exporter_log_unread_bytes{{{TARGETS}}}",
        "bytes",
        needs_logs,
    )
    read = _spread(
        "Logs read",
        "Bytes read from logs each second, on one node.",
        f"rate(nccl_exporter_log_read_bytes_total{{{TARGETS}}}[$__rate_interval])",
        "Bps",
        needs_logs,
    )
    dropped = panels.graph(
        "Dropped input",
        "Input that was unreadable, malformed or past a limit. The exporter logs the first of each kind.",
        {
            "{{collector}}: {{reason}}": "sum by (collector, reason) "
            f"(rate(nccl_exporter_dropped_total{{{TARGETS}}}[$__rate_interval]))"
        },
        unit="cps",
        empty="Nothing was dropped",
    )
    total = f"sum by (collector, reason) (nccl_exporter_dropped_total{{{TARGETS}}})"
    dropped_ever = panels.table(
        "Dropped since start",
        "The same as totals. A rate misses the first drop of each kind.",
        [Column("Collector", "collector"), Column("Reason", "reason"), Column("Count", total, "locale", 90)],
        sort_by="Count",
        empty="Nothing was dropped",
    )
    return ["Input", Line(8, [(6, unread), (6, read), (6, dropped), (6, dropped_ever)])]


def _cost() -> list[str | Line]:
    seconds = f"rate(process_cpu_seconds_total{{{TARGETS}}}[$__rate_interval])"
    resident = f"process_resident_memory_bytes{{{TARGETS}}}"
    cpu = _spread("CPU", "The daemon's share of one core, without its NVML child.", seconds, "percentunit")
    memory = _spread("Memory", "The daemon's resident memory, without its NVML child.", resident, "bytes")
    by_node = f"max by (node) ({resident} * on (cluster, instance) group_left (node) {NODES})"
    heaviest = panels.table(
        "Most memory",
        "The ten exporters that use the most.",
        [NODE_COLUMN, Column("Memory", f"topk(10, {by_node})", "bytes", 120)],
        sort_by="Memory",
        empty=NO_EXPORTERS,
    )
    return ["Cost", Line(8, [(8, cpu), (8, memory), (8, heaviest)])]
