"""Finds training logs and follows them."""

from nccl_exporter.sources.logs.source import LogSource

__all__ = ["LogSource"]
