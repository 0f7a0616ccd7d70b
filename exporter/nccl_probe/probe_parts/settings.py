"""PyTorch's settings that matter to the probe. They are read and set as a group is made, which is when torch does."""

from __future__ import annotations

import os
import sys

# Enough for the probe, where the recorder would otherwise be off.
RING_ENTRIES = 512
# Frames are named for the whole ring, about 3 ms for each thousand entries.
_MOST_WITH_FRAMES = 32_768
TIMING = "TORCH_NCCL_ENABLE_TIMING"
# "1" asks for timing. BY_RUN also says that `run --timing`, and not the job, has set PyTorch's variable.
TIMING_REQUEST, BY_RUN = "NCCL_EXPORTER_TIMING", "run"
OVERLAP_NOTE = (
    "timing stays off, because with CUDA_DEVICE_MAX_CONNECTIONS=1 it would stop compute and communication overlapping"
)


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in str(sys.modules["torch"].__version__).split(".")[:2])


def is_true(value: str) -> bool:
    return value.lower() in ("1", "y", "yes", "t", "true")


def torch_flag(name: str) -> bool:
    """As c10d's getCvarBool reads it: the name without `TORCH_` is the older one."""
    return is_true(os.environ.get(name, os.environ.get(name[len("TORCH_") :], "")))


def timing_costs_overlap() -> bool:
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


class Settings:
    def __init__(self) -> None:
        self.ring = 0
        self.blocking_wait = False
        self.timed = False
        self.records_cpp_frames = False  # Naming those runs addr2line, which can take minutes.
        self.note: str | None = None

    @property
    def can_name_frames(self) -> bool:
        return not self.records_cpp_frames and self.ring <= _MOST_WITH_FRAMES

    def apply(self) -> None:
        self.ring = self.ring or switch_recorder_on()
        self.blocking_wait = self.blocking_wait or torch_flag("TORCH_NCCL_BLOCKING_WAIT")
        self.records_cpp_frames |= torch_flag("TORCH_FR_CPP_STACK") or torch_flag("TORCH_NCCL_TRACE_CPP_STACK")
        request = os.environ.get(TIMING_REQUEST, "")
        wanted = request == BY_RUN or is_true(request)
        if wanted and not timing_costs_overlap():
            os.environ.setdefault(TIMING, os.environ.get("NCCL_ENABLE_TIMING", "1"))
        elif request == BY_RUN:
            os.environ.pop(TIMING, None)
        self.timed = self.timed or torch_flag(TIMING) or torch_flag("TORCH_NCCL_DESYNC_DEBUG")
        self.note = OVERLAP_NOTE if wanted and not self.timed and timing_costs_overlap() else None


def switch_recorder_on() -> int:
    """Returns how many entries the recorder keeps. A size that the job or PyTorch has chosen stays."""
    version = torch_version()
    # Releases that know the first name warn when they find the second.
    names = ["TORCH_FR_BUFFER_SIZE"] * (version >= (2, 8)) + ["TORCH_NCCL_TRACE_BUFFER_SIZE"]
    chosen = next((os.environ[name] for name in names if name in os.environ), "2000" if version >= (2, 11) else "0")
    if int(chosen) > 0:
        return int(chosen)
    os.environ[names[0]] = str(RING_ENTRIES)
    return RING_ENTRIES
