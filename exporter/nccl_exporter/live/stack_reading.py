"""What a stack says: whether the host is blocked on communication."""

from typing import Literal

from nccl_exporter.events.probe import Stack
from nccl_exporter.parsers.frames import is_standard
from nccl_probe.probe_parts.frames import DISPATCHER_FILES

Blocked = Literal["communication", "elsewhere", "unsure"]

# A rank that waits on NCCL keeps its GPU fully busy.
SPINNING_GPU = 0.9
_IDLE_GPU = 0.02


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
        or is_standard(top)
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
        return "communication" if (gpu_utilization or 0) >= SPINNING_GPU else "unsure"
    # On a GPU any call may block behind a collective, and a DataLoader may block behind such a call.
    if nothing_pending and plainly_elsewhere:
        return "elsewhere"
    if gpu_utilization is None:
        return "unsure"
    if gpu_utilization <= _IDLE_GPU and (plainly_elsewhere or main_call in ("running", "other")):
        return "elsewhere"
    return (
        "communication" if gpu_utilization >= SPINNING_GPU and not (nothing_pending or plainly_elsewhere) else "unsure"
    )
