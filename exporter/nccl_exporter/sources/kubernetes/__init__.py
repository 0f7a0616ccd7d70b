"""The pods on this node, from the API server and from the names of the kubelet's log folders."""

from nccl_exporter.sources.kubernetes.source import KubernetesSource

__all__ = ["KubernetesSource"]
