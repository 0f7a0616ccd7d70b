"""What a stack says: whether the host is blocked on communication, and which line is the job's own."""

import posixpath
import re
from collections.abc import Sequence
from typing import Literal

from nccl_exporter.events.probe import Frame, Stack
from nccl_exporter.text import printable
from nccl_probe.probe_parts.frames import DISPATCHER_FILES

Blocked = Literal["communication", "elsewhere", "unsure"]

_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/|^<frozen ")
# A rank that waits on NCCL keeps its GPU fully busy.
_SPINNING_GPU = 0.9
_IDLE_GPU = 0.02


def _is_installed(frame: Frame) -> bool:
    return any(folder in frame.file for folder in _INSTALLED)


def _is_standard(frame: Frame) -> bool:
    return not _is_installed(frame) and _STANDARD.search(frame.file) is not None


def blocked_on(
    stack: Stack, *, backend: str, main_call: str, gpu_utilization: float | None, nothing_pending: bool
) -> Blocked:
    """`nothing_pending` says that the recorder, read during this pause, showed no unfinished operation."""
    if stack.blocked:
        return "communication"
    if not stack.frames:
        return "unsure"
    top = stack.frames[0]
    plainly_elsewhere = (
        stack.interpreting
        or main_call == "sleep"
        or _is_standard(top)
        or not {"sleep", "acquire", "with"}.isdisjoint(stack.words)
    )
    if backend == "gloo":
        # A gloo wait is always on a futex, and a store's is on a socket.
        if plainly_elsewhere or main_call in ("running", "other"):
            return "elsewhere"
        in_backward = "torch/autograd/" in top.file and main_call == "futex"
        return "communication" if in_backward and not nothing_pending else "unsure"
    # A rank that makes a communicator spins with an idle GPU. Compiled code gets there by the dispatcher alone.
    if (stack.launching or top.file.endswith(DISPATCHER_FILES)) and not plainly_elsewhere:
        return "communication" if (gpu_utilization or 0) >= _SPINNING_GPU else "unsure"
    # On a GPU any call may block behind a collective, and a DataLoader may block behind such a call.
    if nothing_pending and plainly_elsewhere:
        return "elsewhere"
    if gpu_utilization is None:
        return "unsure"
    if gpu_utilization <= _IDLE_GPU and (plainly_elsewhere or main_call in ("running", "other")):
        return "elsewhere"
    return (
        "communication" if gpu_utilization >= _SPINNING_GPU and not (nothing_pending or plainly_elsewhere) else "unsure"
    )


def describe_frame(frame: Frame) -> str:
    return printable(f"{posixpath.basename(frame.file)}:{frame.line} in {frame.function}", 120)


def user_frame(frames: Sequence[Frame]) -> str:
    """The innermost line of the job's own code; failing that, of a library other than PyTorch."""
    outside = [frame for frame in frames if not _is_standard(frame) and "/torch/" not in frame.file]
    own = [frame for frame in outside if not _is_installed(frame)]
    return next(map(describe_frame, own or outside or frames), "")
