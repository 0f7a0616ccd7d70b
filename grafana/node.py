"""The Node and GPU dashboard: whether the hardware is at fault."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana import colors, page, panels
from grafana.page import CLUSTER, JOB_COLUMN, NAMESPACE_COLUMN, UUID_COLUMN, Line
from grafana.panels import Column

# GPU series need not carry a node label, so they are found by the targets that said they were on this node.
NODE = f'{CLUSTER}, instance=~"$instance"'
GPUS = f'{NODE}, gpu=~"$gpu"'
NEEDS_NVML = "Needs NVML: run `nccl-exporter doctor` on the node"
NOT_OFFERED = "Needs NVML, and a GPU that reports this"
THROTTLE_STATES = {
    "full speed": colors.State(0, colors.GOOD),
    "power cap": colors.State(1, colors.STARTING),
    "hardware slowdown": colors.State(2, colors.CAUTION),
    "too hot": colors.State(3, colors.BAD),
    "power brake": colors.State(4, colors.BROKEN),
}
_THROTTLE_REASONS = {
    "power cap": "power_cap",
    "hardware slowdown": "hw_slowdown",
    "too hot": "sw_thermal|hw_thermal",
    "power brake": "power_brake",
}


def gpu_problems(gpus: str) -> str:
    """One series for each problem of the selected GPUs, named in the label `problem`."""
    problems = [
        ("Lost", "", f"nccl_gpu_lost{{{gpus}}} == 1"),
        (
            "Xid $1",
            "xid",
            f'nccl_gpu_last_xid_timestamp_seconds{{{gpus}, xid_severity="critical"}} > time() - $__range_s',
        ),
        ("Driver asks for: $1", "action", f'nccl_gpu_recovery_action_info{{{gpus}, action!="none"}}'),
        ("Uncorrectable ECC errors", "", f'nccl_gpu_ecc_errors_total{{{gpus}, kind="uncorrectable"}} > 0'),
        ("Row remap failed", "", f"nccl_gpu_row_remap_failed{{{gpus}}} == 1"),
        ("NVLink down", "", f"nccl_gpu_nvlinks_down{{{gpus}}} > 0"),
        ("Throttled: $1", "reason", f'nccl_gpu_throttled{{{gpus}, reason=~"sw_thermal|hw_thermal|power_brake"}} == 1'),
    ]
    return "\nor ".join(
        f'label_replace({query}, "problem", "{text}", "{label}", "(.*)")' for text, label, query in problems
    )


def build() -> Dashboard:
    exporters = f'nccl_exporter_build_info{{{CLUSTER}, node="$node"}}'
    return page.dashboard(
        "nccl-node",
        "One node's GPUs, and the rank on each.",
        [
            page.one_of("node", "Node", f"label_values(nccl_exporter_build_info{{{CLUSTER}}}, node)"),
            page.any_of("instance", "Exporter", f"label_values({exporters}, instance)", all_value=None),
            page.any_of("gpu", "GPU", f"label_values(nccl_gpu_info{{{NODE}}}, gpu)"),
        ],
        [Line(10, [(17, _ranks()), (7, _problems())]), *_load(), *_faults(), *_links()],
        [
            page.annotation(
                "Xid",
                f"max by (gpu, xid) (nccl_gpu_last_xid_timestamp_seconds{{{GPUS}}}) * 1000",
                colors.BAD,
                value_is_time=True,
            ).text_format("Xid {{xid}} on GPU {{gpu}}"),
            page.annotation(
                "OOM kill",
                f"max(nccl_node_last_oom_kill_timestamp_seconds{{{NODE}}}) * 1000",
                colors.BROKEN,
                value_is_time=True,
            ),
        ],
    )


def _gauge(metric: str) -> dict[str, str]:
    return {"GPU {{gpu}}": f"max by (gpu) ({metric}{{{GPUS}}})"}


def _rate(metric: str) -> str:
    return f"max by (gpu, kind) (rate({metric}{{{GPUS}}}[$__rate_interval]))"


def _ranks() -> panels.Panel:
    rank = "training_namespace, training_job, rank"
    gpus = f"max by (uuid, gpu) (nccl_gpu_info{{{GPUS}}})"
    state = f'topk by ({rank}) (1, nccl_rank_state{{{NODE}, state!="exited"}} == 1)'
    ranks = f"nccl_rank_info{{{NODE}}} * on ({rank}) group_left (state) {state}"
    placed = f"({ranks}) * on (uuid) group_left (gpu) {gpus}"
    # Ranks whose GPU is not known, and GPUs with no rank, are rows too.
    unplaced = f"({ranks}) unless on (uuid) nccl_gpu_info{{{NODE}}}"
    return panels.table(
        "The rank on each GPU",
        "Ranks are matched to GPUs by the probe, or by NVML's process list, which needs the host's PID namespace.",
        [
            Column("GPU", "gpu", width=70),
            Column("Rank", "rank", width=80),
            Column("State", "state", width=120, states=colors.RANK_STATES),
            JOB_COLUMN,
            NAMESPACE_COLUMN,
            UUID_COLUMN,
        ],
        rows=f"group by (gpu, uuid, {rank}, state) ({placed} or {unplaced} or on (uuid) {gpus})",
        empty=NEEDS_NVML,
    )


def _problems() -> panels.Panel:
    return panels.table(
        "Problems",
        "What is wrong now, and the critical Xids in the time range.",
        [Column("GPU", "gpu", width=70), Column("Problem", "problem")],
        rows=f"group by (gpu, problem) ({gpu_problems(GPUS)})",
        empty="None, of the GPUs that NVML shows",
    )


def _load() -> list[str | Line]:
    utilization = panels.graph(
        "Utilisation",
        "A GPU that waits in NCCL shows 100% at low power. One whose rank is stuck on the host shows 0%.",
        _gauge("nccl_gpu_utilization_ratio"),
        unit="percentunit",
        empty=NEEDS_NVML,
    ).max(1)
    power = panels.graph(
        "Power",
        "Power that falls while utilisation stays at 100% is a GPU waiting for a peer.",
        _gauge("nccl_gpu_power_watts") | {"limit": f"min(nccl_gpu_power_limit_watts{{{GPUS}}})"},
        unit="watt",
        empty=NEEDS_NVML,
        line_colors={"limit": colors.UNKNOWN},
    )
    memory = panels.graph(
        "Memory",
        "GPU memory allocated, including what PyTorch has cached.",
        _gauge("nccl_gpu_memory_used_bytes") | {"capacity": f"min(nccl_gpu_memory_capacity_bytes{{{GPUS}}})"},
        unit="bytes",
        empty=NEEDS_NVML,
        line_colors={"capacity": colors.UNKNOWN},
    )
    temperature = panels.graph(
        "Temperature",
        "The temperature of each die. One that runs well above its neighbours throttles first.",
        _gauge("nccl_gpu_temperature_celsius"),
        unit="celsius",
        empty=NEEDS_NVML,
        axis="fitted",
    )
    codes = " or ".join(
        f'nccl_gpu_throttled{{{GPUS}, reason=~"{reasons}"}} * {THROTTLE_STATES[name].code}'
        for name, reasons in _THROTTLE_REASONS.items()
    )
    throttling = panels.timeline(
        "Throttling",
        "The worst reason that holds each GPU's clocks down. The power cap is normal under load.",
        "GPU {{gpu}}",
        f"max by (gpu) ({codes})",
        states=THROTTLE_STATES,
        empty=NEEDS_NVML,
    )
    return [
        "Load",
        Line(8, [(12, utilization), (12, power)]),
        Line(8, [(8, memory), (8, temperature), (8, throttling)]),
    ]


def _faults() -> list[str | Line]:
    def by_gpu(metric: str, kind: str) -> str:
        return f'max by (gpu) ({metric}{{{GPUS}, kind="{kind}"}})'

    xid = "max by (gpu, xid, xid_severity)"
    xids = panels.table(
        "Xid errors",
        "Driver errors since the exporter started. --collector.kernel adds those that NVML misses.",
        [
            Column("GPU", "gpu", width=70),
            Column("Xid", "xid", width=70),
            Column("Severity", "xid_severity"),
            Column("Count", f"{xid} (nccl_gpu_xid_errors_total{{{GPUS}}})", "none", 80),
            Column("Last", f"{xid} (nccl_gpu_last_xid_timestamp_seconds{{{GPUS}}}) * 1000", "dateTimeAsIso", 180),
        ],
        sort_by="Last",
        empty="None from NVML. --collector.kernel adds those that it misses",
    )
    ecc = panels.table(
        "ECC errors and remapped rows",
        "Errors since the GPU was last reset. A pending remap is harmless, and is applied at the next reset.",
        [
            Column("GPU", "gpu", width=70),
            Column("Uncorrectable", by_gpu("nccl_gpu_ecc_errors_total", "uncorrectable"), "none"),
            Column("Correctable", by_gpu("nccl_gpu_ecc_errors_total", "correctable"), "none"),
            Column("Rows remapped", f"sum by (gpu) (max by (gpu, kind) (nccl_gpu_remapped_rows{{{GPUS}}}))", "none"),
            Column("Remap pending", f"max by (gpu) (nccl_gpu_row_remap_pending{{{GPUS}}})", "bool_yes_no"),
            Column("Remap failed", f"max by (gpu) (nccl_gpu_row_remap_failed{{{GPUS}}})", "bool_yes_no"),
        ],
        empty=NOT_OFFERED,
    )
    return ["Faults", Line(10, [(10, xids), (14, ecc)])]


def _links() -> list[str | Line]:
    graphs = [
        panels.graph(
            "NVLinks up",
            "A step down is a link that failed.",
            _gauge("nccl_gpu_nvlinks_up"),
            unit="none",
            empty=NOT_OFFERED,
        ).decimals(0),
        panels.graph(
            "NVLink traffic",
            "Data sent over all of a GPU's links. It stops in a stall.",
            {"GPU {{gpu}}": _rate("nccl_gpu_nvlink_transmit_bytes_total")},
            unit="Bps",
            empty=NOT_OFFERED,
        ),
        panels.graph(
            "NVLink errors",
            "Replay, recovery, CRC and symbol errors a second. A steady rate on one GPU is a bad link.",
            {"GPU {{gpu}}": f"sum by (gpu) ({_rate('nccl_gpu_nvlink_errors_total')})"},
            unit="cps",
            empty=NOT_OFFERED,
        ),
        panels.graph(
            "PCIe replays",
            "Packets sent again each second. A steady rate is a badly seated card or riser.",
            {"GPU {{gpu}}": _rate("nccl_gpu_pcie_replays_total")},
            unit="cps",
            empty=NOT_OFFERED,
        ),
    ]
    return ["Links", Line(8, [(6, graph) for graph in graphs]), Line(6, [(24, _ports())])]


def _ports() -> panels.Panel:
    def by_port(query: str) -> str:
        return f"max by (device, port) ({query})"

    errors = f"max by (device, port, kind) (increase(nccl_port_fatal_errors_total{{{NODE}}}[$__range]))"
    return panels.table(
        "RDMA ports",
        "A fatal error is the link going down, or an error that breaks a transfer. The count is for this time range.",
        [
            Column("Device", "device"),
            Column("Port", "port"),
            Column("Active", by_port(f"nccl_port_up{{{NODE}}}"), "bool_yes_no"),
            Column("Sent", by_port(f"rate(nccl_port_transmitted_bytes_total{{{NODE}}}[$__rate_interval])"), "Bps"),
            Column("Received", by_port(f"rate(nccl_port_received_bytes_total{{{NODE}}}[$__rate_interval])"), "Bps"),
            Column("Fatal errors", f"round(sum by (device, port) ({errors}))", "none"),
        ],
        sort_by="Fatal errors",
        empty="This node has no RDMA ports",
    )
