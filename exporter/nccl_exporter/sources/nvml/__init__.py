"""GPU readings and Xid errors from NVML, which is called only in a child process."""

from nccl_exporter.sources.nvml.source import NvmlSource, has_nvidia_gpu, read_once

__all__ = ["NvmlSource", "has_nvidia_gpu", "read_once"]
