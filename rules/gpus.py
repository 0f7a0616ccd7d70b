"""Warnings about GPUs."""

from rules.exporters import WITH_NODE
from rules.model import Alert, Comment, Entry
from rules.settings import XID_SECONDS
from rules.templates import NODE_DASHBOARD

RULES: list[Entry] = [
    Alert(
        "NcclGpuLost",
        f"""
        max by (cluster, node, gpu, uuid) (
          nccl_gpu_trouble{{kind="lost"}}
          {WITH_NODE}
        )
        """,
        keep_firing_for="5m",
        severity="warning",
        summary="GPU {{ $labels.gpu }} on {{ $labels.node }} is lost",
        description="The driver can no longer reach it.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclGpuCriticalXid",
        f"""
        max by (cluster, node, gpu, uuid, pci_bus_id, xid) (
          (nccl_gpu_last_xid_timestamp_seconds{{xid_severity="critical"}} > time() - {XID_SECONDS})
          {WITH_NODE}
        )
        """,
        severity="warning",
        summary="Xid {{ $labels.xid }} on {{ $labels.node }}{{ with $labels.gpu }}, GPU {{ . }}{{ end }}",
        description="The device at {{ $labels.pci_bus_id }} last reported it at {{ humanizeTimestamp $value }}.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclGpuNeedsReset",
        f"""
        max by (cluster, node, gpu, uuid, action) (
          nccl_gpu_recovery_action_info{{action!="none"}}
          {WITH_NODE}
        )
        """,
        keep_firing_for="5m",
        severity="warning",
        summary="The driver asks for {{ $labels.action }} of GPU {{ $labels.gpu }} on {{ $labels.node }}",
        description="The GPU will not work as it should until that is done.",
        dashboard=NODE_DASHBOARD,
    ),
    Comment("The driver's count returns to 0 when the GPU is reset, which is also the cure."),
    Alert(
        "NcclGpuUncorrectableEcc",
        f"""
        max by (cluster, node, gpu, uuid) (
          nccl_gpu_trouble{{kind="uncorrectable_ecc"}}
          {WITH_NODE}
        )
        """,
        keep_firing_for="5m",
        severity="warning",
        summary="GPU {{ $labels.gpu }} on {{ $labels.node }} has uncorrectable memory errors",
        description="Errors since its last reset: {{ $value }}.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclGpuRowRemapFailed",
        f"""
        max by (cluster, node, gpu, uuid) (
          nccl_gpu_trouble{{kind="row_remap_failed"}}
          {WITH_NODE}
        )
        """,
        keep_firing_for="5m",
        severity="warning",
        summary="GPU {{ $labels.gpu }} on {{ $labels.node }} could not replace a bad memory row",
        description="A reset does not mend this.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclGpuThrottled",
        f"""
        max by (cluster, node, gpu, uuid, reason) (
          nccl_gpu_trouble{{kind="throttled"}}
          {WITH_NODE}
        )
        """,
        for_="5m",
        keep_firing_for="5m",
        severity="warning",
        summary="GPU {{ $labels.gpu }} on {{ $labels.node }} is throttled: {{ $labels.reason }}",
        description="Its clocks are held down, and every job that uses it runs at its pace.",
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclGpuNvlinkDown",
        f"""
        max by (cluster, node, gpu, uuid) (
          nccl_gpu_trouble{{kind="nvlinks_down"}}
          {WITH_NODE}
        )
        """,
        for_="1m",
        keep_firing_for="5m",
        severity="warning",
        summary="GPU {{ $labels.gpu }} on {{ $labels.node }} has lost NVLinks",
        description="Links down: {{ $value }}.",
        dashboard=NODE_DASHBOARD,
    ),
]
