"""Metrics about this node's GPUs and its kernel log."""

from collections.abc import Iterator

from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.outputs.metrics.base import Metric, Sample
from nccl_exporter.state.gpus import GpuView

GPU = ("gpu", "uuid")
XID = (*GPU, "pci_bus_id", "xid", "xid_severity")
_ABNORMAL_THROTTLES = ("sw_thermal", "hw_thermal", "power_brake")

# Load
INFO = Metric("nccl_gpu_info", (*GPU, "model", "pci_bus_id", "driver_version"), "What a GPU is, and where.")
UTILIZATION = Metric(
    "nccl_gpu_utilization_ratio", GPU, "Share of time with a kernel running. Waiting in NCCL counts as 1."
)
MEMORY_UTILIZATION = Metric(
    "nccl_gpu_memory_utilization_ratio", GPU, "Share of time with GPU memory being read or written."
)
MEMORY_USED = Metric("nccl_gpu_memory_used_bytes", GPU, "GPU memory allocated.")
MEMORY_TOTAL = Metric("nccl_gpu_memory_capacity_bytes", GPU, "GPU memory installed.")
POWER = Metric("nccl_gpu_power_watts", GPU, "Power draw.")
POWER_LIMIT = Metric("nccl_gpu_power_limit_watts", GPU, "The power limit in force.")
ENERGY = Metric("nccl_gpu_energy_joules_total", GPU, "Energy used since the driver was loaded.")
TEMPERATURE = Metric("nccl_gpu_temperature_celsius", GPU, "Temperature of the die.")
MEMORY_TEMPERATURE = Metric("nccl_gpu_memory_temperature_celsius", GPU, "Temperature of the memory.")
CLOCK = Metric("nccl_gpu_clock_hertz", (*GPU, "clock"), "Current speed of the sm or memory clock.")
THROTTLED = Metric(
    "nccl_gpu_throttled",
    (*GPU, "reason"),
    "1 while clocks are held down for the reason: power_cap (normal under load), hw_slowdown, sw_thermal, "
    "hw_thermal or power_brake.",
)

# Faults
TROUBLE = Metric(
    "nccl_gpu_trouble",
    (*GPU, "kind", "reason"),
    "What the alerts read. A healthy GPU has none. The kind is lost, row_remap_failed, throttled with its reason, "
    "or else uncorrectable_ecc or nvlinks_down, whose value is the count.",
)
LOST = Metric("nccl_gpu_lost", GPU, "1 when the driver can no longer reach the GPU.")
RECOVERY_ACTION = Metric(
    "nccl_gpu_recovery_action_info",
    (*GPU, "action"),
    "What the driver says the GPU needs: none, reset, reboot, drain_p2p, drain_and_reset, recover_imex, bus_reset, "
    "system_reboot or other.",
)
XID_ERRORS = Metric(
    "nccl_gpu_xid_errors_total",
    XID,
    "Xid errors from NVML and the kernel log, each counted once. "
    "The xid_severity is critical, warning, application or info.",
)
LAST_XID = Metric("nccl_gpu_last_xid_timestamp_seconds", XID, "When the Xid error last happened.")
ECC_ERRORS = Metric(
    "nccl_gpu_ecc_errors_total",
    (*GPU, "kind"),
    "Memory errors since the driver was loaded or the GPU reset. The kind is correctable or uncorrectable.",
)
LIFETIME_ECC_ERRORS = Metric(
    "nccl_gpu_lifetime_ecc_errors_total", (*GPU, "kind"), "Memory errors over the life of the GPU."
)
REMAPPED_ROWS = Metric(
    "nccl_gpu_remapped_rows", (*GPU, "kind"), "Memory rows replaced after correctable or uncorrectable errors."
)
ROW_REMAP_PENDING = Metric("nccl_gpu_row_remap_pending", GPU, "1 when a row will be replaced at the next reset.")
ROW_REMAP_FAILED = Metric("nccl_gpu_row_remap_failed", GPU, "1 when a bad row could not be replaced.")

# Links
PCIE_REPLAYS = Metric("nccl_gpu_pcie_replays_total", GPU, "PCIe packets that had to be sent again.")
PCIE_WIDTH = Metric("nccl_gpu_pcie_lanes", GPU, "Current width of the PCIe link.")
PCIE_MAX_WIDTH = Metric("nccl_gpu_pcie_max_lanes", GPU, "The widest PCIe link that the GPU and slot allow.")
NVLINKS_UP = Metric("nccl_gpu_nvlinks_up", GPU, "NVLinks that are active.")
NVLINKS_DOWN = Metric(
    "nccl_gpu_nvlinks_down",
    GPU,
    "NVLinks missing, against the most that this GPU has had or what most GPUs of its model on the node have. "
    "Links that were never cabled do not count.",
)
NVLINK_ERRORS = Metric(
    "nccl_gpu_nvlink_errors_total",
    (*GPU, "kind"),
    "Errors over all of the GPU's NVLinks. The kind is replay, recovery, crc or symbol.",
)
NVLINK_TRANSMITTED = Metric("nccl_gpu_nvlink_transmit_bytes_total", GPU, "Data sent over all NVLinks.")
NVLINK_RECEIVED = Metric("nccl_gpu_nvlink_receive_bytes_total", GPU, "Data received over all NVLinks.")

# The node
OOM_KILLS = Metric(
    "nccl_node_oom_kills_total", (), "Processes killed for want of host memory. Needs the kernel collector."
)
LAST_OOM_KILL = Metric(
    "nccl_node_last_oom_kill_timestamp_seconds", (), "When a process was last killed for want of host memory."
)


def samples(view: GpuView) -> Iterator[Sample]:
    for gpu in view.readings:
        yield from _gpu_samples(gpu, view.nvlinks_down.get(gpu.uuid))
        yield from _troubles(gpu, view.nvlinks_down.get(gpu.uuid))
    for xid in view.xids:
        labels = ("" if xid.gpu is None else str(xid.gpu), xid.uuid, xid.pci_bus_id, str(xid.xid), xid.severity.value)
        yield XID_ERRORS, labels, xid.tally.total
        yield LAST_XID, labels, xid.tally.last_time
    if view.oom_kills is not None:
        yield OOM_KILLS, (), view.oom_kills.total
        yield LAST_OOM_KILL, (), view.oom_kills.last_time


def _troubles(gpu: GpuReading, nvlinks_down: int | None) -> Iterator[Sample]:
    """In a healthy fleet, rules that read these have nothing to read."""
    for kind, reason, amount in (
        ("lost", "", gpu.lost),
        ("nvlinks_down", "", nvlinks_down),
        ("row_remap_failed", "", gpu.row_remap_failed),
        ("uncorrectable_ecc", "", gpu.ecc_errors.get("uncorrectable")),
        *(("throttled", reason, gpu.throttled.get(reason)) for reason in _ABNORMAL_THROTTLES),
    ):
        if amount:
            yield TROUBLE, (str(gpu.index), gpu.uuid, kind, reason), float(amount)


def _gpu_samples(gpu: GpuReading, nvlinks_down: int | None) -> Iterator[Sample]:
    labels = (str(gpu.index), gpu.uuid)
    yield INFO, (*labels, gpu.model, gpu.pci_bus_id, gpu.driver_version), 1
    if gpu.recovery_action is not None:
        yield RECOVERY_ACTION, (*labels, gpu.recovery_action), 1
    for metric, value in (
        (LOST, gpu.lost),
        (UTILIZATION, gpu.utilization),
        (MEMORY_UTILIZATION, gpu.memory_utilization),
        (MEMORY_USED, gpu.memory_used_bytes),
        (MEMORY_TOTAL, gpu.memory_total_bytes),
        (POWER, gpu.power_watts),
        (POWER_LIMIT, gpu.power_limit_watts),
        (ENERGY, gpu.energy_joules),
        (TEMPERATURE, gpu.temperature_celsius),
        (MEMORY_TEMPERATURE, gpu.memory_temperature_celsius),
        (ROW_REMAP_PENDING, gpu.row_remap_pending),
        (ROW_REMAP_FAILED, gpu.row_remap_failed),
        (PCIE_REPLAYS, gpu.pcie_replays),
        (PCIE_WIDTH, gpu.pcie_width),
        (PCIE_MAX_WIDTH, gpu.pcie_max_width),
        (NVLINKS_UP, gpu.nvlinks_up),
        (NVLINKS_DOWN, nvlinks_down),
        (NVLINK_TRANSMITTED, gpu.nvlink_transmitted_bytes),
        (NVLINK_RECEIVED, gpu.nvlink_received_bytes),
    ):
        if value is not None:
            yield metric, labels, float(value)
    for metric, values in (
        (CLOCK, gpu.clock_hertz),
        (THROTTLED, gpu.throttled),
        (ECC_ERRORS, gpu.ecc_errors),
        (LIFETIME_ECC_ERRORS, gpu.lifetime_ecc_errors),
        (REMAPPED_ROWS, gpu.remapped_rows),
        (NVLINK_ERRORS, gpu.nvlink_errors),
    ):
        for kind, amount in values.items():
            yield metric, (*labels, kind), float(amount)
