"""What each cause means, and what to do about it."""

from typing import NamedTuple

from nccl_exporter.blame import Reason
from nccl_exporter.events.logs import Cause


class Advice(NamedTuple):
    headline: str
    steps: tuple[str, ...]


RECORDER = (
    "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and analyze the dumps with the logs."
)
NCCL2_RECORDER = (
    "Each rank that timed out wrote a dump on its node, by default to ~/.cache/torch/comm_lib_trace_rank_N. "
    "Analyze those with the logs. TORCH_FR_DUMP_TEMP_FILE moves them, as to a shared disk; nccl-lazy writes none."
)
_LIVE = "Start the job with `nccl-exporter run --`, so that the daemon names the rank while it still hangs."

ADVICE = {
    Cause.NONE: Advice("no failure found", ()),
    Cause.COLLECTIVE_TIMEOUT: Advice(
        "a collective timed out",
        (
            "Ranks that timed out were waiting. Look at what the late one did last: checkpoint, evaluation, data.",
            RECORDER,
            _LIVE,
        ),
    ),
    Cause.COLLECTIVE_MISMATCH: Advice(
        "ranks disagreed about a collective",
        (
            "Look for code that depends on the rank or its data: uneven batches, a skipped step, rank-0-only calls.",
            "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which stops at the first call that differs.",
        ),
    ),
    Cause.WATCHDOG_HANG: Advice(
        "PyTorch's watchdog thread got stuck",
        (
            "Look for a CUDA call that never returned, or a thread that holds the GIL: take stacks with py-spy.",
            "Check the node's kernel log for Xid errors.",
            RECORDER,
        ),
    ),
    Cause.CUDA_OOM: Advice(
        "a GPU ran out of memory",
        (
            "Lower the batch size or sequence length, or use activation checkpointing or more sharding.",
            "If much memory is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            "Check with nvidia-smi that no other process is on that GPU.",
        ),
    ),
    Cause.HOST_OOM: Advice(
        "the host ran out of memory",
        (
            "Raise the job's memory limit, or use fewer DataLoader workers and less prefetching.",
            "Check whether every rank loads a whole checkpoint or data set into host memory.",
        ),
    ),
    Cause.CUDA_ERROR: Advice(
        "a CUDA call failed",
        (
            "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel; an index out of range is the usual reason.",
            "If it keeps happening on one GPU, check that node's kernel log for Xid errors.",
        ),
    ),
    Cause.GPU_FAULT: Advice(
        "a GPU failed",
        (
            "Take the node out of service and restart the job elsewhere from its last checkpoint.",
            "Read `dmesg | grep Xid` and `nvidia-smi -q -d ECC,ROW_REMAPPER` there; reset or replace the GPU.",
        ),
    ),
    Cause.NETWORK_ERROR: Advice(
        "ranks lost contact with each other",
        (
            "Check first whether the peer died: analyze the logs of every node together.",
            "Check the links at both ends (ibstat, port error counters), and NCCL_SOCKET_IFNAME and NCCL_IB_HCA.",
        ),
    ),
    Cause.NCCL_ERROR: Advice(
        "NCCL reported an error",
        (
            "Run with NCCL_DEBUG=INFO and read the first NCCL WARN line.",
            "Check that each rank has a GPU of its own, that /dev/shm is large enough, and that versions match.",
        ),
    ),
    Cause.RENDEZVOUS_FAILURE: Advice(
        "the ranks could not find each other",
        (
            "Check that every node started, and agrees on MASTER_ADDR, MASTER_PORT and the world size.",
            "Check that the port is free and reachable, and read the first node's log: it hosts the store.",
        ),
    ),
    Cause.PROCESS_KILLED: Advice(
        "a process was killed or crashed",
        (
            "For SIGKILL, look for the OOM killer in the node's kernel log or the pod's status.",
            "If a node or a Ray worker was lost, read that node's own logs.",
            "For SIGBUS, enlarge /dev/shm. For SIGSEGV or SIGABRT, run with PYTHONFAULTHANDLER=1.",
        ),
    ),
    Cause.TERMINATED: Advice(
        "the job was stopped from outside",
        ("Ask the scheduler why (sacct, kubectl describe pod): a time limit, a preemption or a person.",),
    ),
    Cause.APPLICATION_ERROR: Advice(
        "the training program raised an error",
        (
            "Read the first traceback; later errors on other ranks usually follow from it.",
            "If there is only an exit code, find that rank's standard error (torchrun --tee 3 shows it).",
        ),
    ),
    Cause.UNKNOWN: Advice(
        "the job ended, and these logs do not say why",
        ("Analyze the whole output of every node, standard error included.", _LIVE),
    ),
}

# For a stall that was seen live.
HALTED_ADVICE = "The waiting ranks are victims. Start with the suspect's line of code, and the stack that leads to it."
_GPU = (
    "Run `nvidia-smi` and `dmesg | grep Xid` on the suspect's node. If they show no fault, suspect an earlier kernel."
)
STALL_ADVICE = {
    Reason.NONE: "Check the nodes that are out of sight first, and then the links and GPUs of the others.",
    Reason.GPU_NOT_STARTED: _GPU,
    Reason.LEFT_BEHIND: _GPU,
}
