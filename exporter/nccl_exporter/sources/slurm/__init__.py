"""The Slurm jobs on this node: which from its cgroups, and whose from the controller."""

from nccl_exporter.sources.slurm.source import SlurmSource

__all__ = ["SlurmSource"]
