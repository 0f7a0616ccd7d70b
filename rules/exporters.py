"""The node behind each scrape target, and warnings about the monitoring itself."""

from rules.model import Alert, Comment, Entry, Record
from rules.settings import UNREAD_LOG_BYTES
from rules.templates import NODE_DASHBOARD

# Gives the series before it the label `node`.
WITH_NODE = "* on (cluster, instance) group_left (node) nccl_exporter:node:info"
_ERRORS = 'nccl_exporter_dropped_total{reason=~"parser_error|internal_error"}'

TARGETS: list[Entry] = [
    Comment("The node behind each target, remembered while the target is down. Scrapes need not add a node label."),
    Record(
        "nccl_exporter:node:info",
        """
        topk by (cluster, instance) (1, group by (cluster, instance, node) (nccl_exporter_build_info))
        or on (cluster, instance) (nccl_exporter:node:info and on (cluster, instance) up == 0)
        """,
    ),
]

RULES: list[Entry] = [
    Comment("Any target that has been an exporter, and any that is named like one and has never answered."),
    Alert(
        "NcclExporterDown",
        """
        nccl_exporter:node:info and on (cluster, instance) max by (cluster, instance) (up) == 0
        or on (cluster, instance) group by (cluster, instance, node) (up{job=~".*nccl.exporter.*"} == 0)
        """,
        for_="5m",
        severity="warning",
        summary="The exporter on {{ or $labels.node $labels.instance }} is down",
        description="Prometheus cannot scrape {{ $labels.instance }}, so no rank there can be named in a stall.",
        dashboard=NODE_DASHBOARD,
    ),
    Record(
        "nccl_exporter:collector_down:info",
        """
        group by (cluster, job, instance, collector) (
          nccl_exporter_collector_up == 0 unless nccl_exporter_collector_expected == 0
        )
        """,
    ),
    Alert(
        "NcclExporterBlind",
        f"""
        group by (cluster, node, collector) (
          nccl_exporter:collector_down:info
          {WITH_NODE}
        )
        """,
        for_="5m",
        severity="warning",
        summary="The {{ $labels.collector }} collector on {{ $labels.node }} does not work",
        description="""
        What it would have seen raises no alert. `nccl-exporter doctor` on the node says why.
        {{- if eq $labels.collector "nvml" }}
        A pod that started before the NVIDIA driver never gets its library: delete the exporter's pod on that node.
        {{- end }}
        """,
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclExporterBehind",
        f"""
        max by (cluster, node) (
          (nccl_exporter_log_unread_bytes > {UNREAD_LOG_BYTES})
          {WITH_NODE}
        )
        """,
        for_="10m",
        severity="warning",
        summary="The exporter on {{ $labels.node }} cannot keep up with the logs",
        description="{{ humanize1024 $value }}B are unread, so timeouts and failures are seen late.",
        dashboard=NODE_DASHBOARD,
    ),
    Comment("One error costs a moment's input. Errors in two spans of five minutes are lasting."),
    Alert(
        "NcclExporterDropsInput",
        f"""
        group by (cluster, node, collector, reason) (
          (
            increase(nccl_exporter_dropped_total{{reason=~"too_many_jobs|too_many_processes"}}[5m]) > 0
            or increase({_ERRORS}[5m]) > 0 and increase({_ERRORS}[5m] offset 5m) > 0
          )
          {WITH_NODE}
        )
        """,
        for_="1m",
        severity="warning",
        summary="The exporter on {{ $labels.node }} turns input away: {{ $labels.reason }}",
        description="A job there could hang or fail with no alert. The exporter's log says what was dropped.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclSettingsMissing",
        "absent(nccl_setting:confirm_seconds)",
        for_="5m",
        severity="warning",
        summary="The nccl-exporter rules have no settings",
        description="Nothing can page until settings.rules.yml is loaded beside the other rule files.",
        dashboard=None,
        has_settings=False,
    ),
]
