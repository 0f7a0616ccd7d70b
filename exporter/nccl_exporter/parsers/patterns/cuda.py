"""CUDA and ROCm errors as PyTorch words them (c10/cuda), and the NVIDIA driver's kernel messages."""

import re
from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Fault, Role, Severity, Trait
from nccl_exporter.events.xids import XidSeverity, xid_severity
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Rule, fault

KERNEL_FAULTS = "an illegal [a-z ]{1,40}ed|unspecified launch failure|device-side assert triggered"
_CHANNEL_STOPPED = 43  # harmless to the GPU, but the process that it names is over
_CORRECTED_ERRORS = 92
_ADDRESS = r"(?:PCI:)?(?P<address>[0-9a-fA-F:.]{7,16})"
_XID_OF_A_GPU = re.compile(rf"Xid \({_ADDRESS}".encode())


def _xid(found: Match, context: Context) -> Fault:
    return _graded(int(found["code"]), found["text"].decode(errors="replace"), found["address"].decode(), context)


def _previous_xid(found: Match, context: Context) -> Fault | None:
    """Xid 45 only says that a process lost the GPU. The one that it blames was then no harmless one."""
    address = _XID_OF_A_GPU.search(context.head)
    return _graded(int(found["code"]), "Fatal", address["address"].decode(), context) if address else None


def _graded(code: int, text: str, address: str, context: Context) -> Fault:
    grade = xid_severity(code, text)
    by_program = grade is XidSeverity.APPLICATION or code == _CHANNEL_STOPPED
    harmless = not by_program and (grade is XidSeverity.INFO or code == _CORRECTED_ERRORS or "Nonfatal" in text)
    return Fault(
        cause=Cause.CUDA_ERROR if by_program else Cause.GPU_FAULT,
        role=Role.VICTIM if harmless else Role.WITNESS,
        severity=Severity.HINT if harmless else Severity.ERROR if by_program else Severity.FATAL,
        summary=f"Xid {code} on GPU {address}",
        **context.where,
    )


_oom = partial(fault, cause=Cause.CUDA_OOM, role=Role.ORIGIN, summary=summaries.NO_GPU_MEMORY)
_error = partial(fault, cause=Cause.CUDA_ERROR, role=Role.ORIGIN)
_hardware = partial(fault, cause=Cause.GPU_FAULT, role=Role.ORIGIN, severity=Severity.FATAL)
# The runtime's own strings are words alone, so stopping at anything else keeps a job's text out.
_TEXT = r"(?P<text>[A-Za-z_-]{1,40}(?: (?!CUDA|Search|Compile|For|when)[A-Za-z_/-]{1,20}){0,9})"

RULES = (
    # A rank that is out of step in an object collective reads another call's bytes as a length.
    fault(
        "CUDA out of memory",
        Cause.COLLECTIVE_MISMATCH,
        Role.WITNESS,
        "a collective delivered a size of over 1 EB",
        then=r"\. Tried to allocate more than 1EB",
    ),
    _oom("CUDA out of memory"),
    _oom("HIP out of memory"),
    _oom("XPU out of memory"),
    _oom("NPU out of memory"),
    _oom("torch.OutOfMemoryError", then=": (?!CUDA out|HIP out)"),
    _oom("torch.cuda.OutOfMemoryError", then=": (?!CUDA out|HIP out)"),
    _oom("CUBLAS_STATUS_ALLOC_FAILED"),
    _oom("CUDNN_STATUS_ALLOC_FAILED"),
    _oom("CUDA_ERROR_OUT_OF_MEMORY"),
    _oom("cudaErrorMemoryAllocation"),
    _hardware("uncorrectable ECC error", then=" (?:encountered|detected)", summary="uncorrectable ECC error"),
    _hardware("uncorrectable NVLink error", summary="uncorrectable NVLink error"),
    _hardware("over nvlink or a hardware error", summary=summaries.PEER_MEMORY, trait=Trait.OF_A_PEER),
    _hardware("fallen off the bus", role=Role.WITNESS, summary="a GPU fell off the bus"),
    _hardware("GPU is lost", role=Role.WITNESS, summary="a GPU is lost"),
    _hardware("the device handle for GPU", then=r".{0,30}Unknown Error", role=Role.WITNESS, summary="a GPU is lost"),
    _hardware("SXid (PCI:", then=r"[^)]{0,40}\): (?P<code>\d{1,6}), Fatal", summary="fatal NVSwitch SXid {code}"),
    Rule(
        "Xid (",
        _ADDRESS + r"[^)]{0,40}\): (?P<code>\d{1,3}),(?=(?P<text>.{0,200}))",
        _xid,
    ),
    Rule("caused by previous Xid ", r"(?P<code>\d{1,3})", _previous_xid),
    *(
        rule
        for literal in ("CUDA error: ", "HIP error: ", "CUDA driver error: ", "Triton Error [CUDA]: ", "CUDA Error: ")
        for rule in (
            _oom(literal, then="(?=out of memory)"),
            _error(
                literal,
                then="(?!uncorrectable|Invalid access of peer|CUBLAS_STATUS_ALLOC)" + _TEXT,
                summary="CUDA error: {text}",
            ),
        )
    ),
    _error("Capture cuda graph failed", role=Role.VICTIM, summary=summaries.CAPTURE_FAILED),
    _error(
        "Failed: Cuda error ",
        then=r"\S{0,200}?(?P<file>\w{1,40})\.cuh?:\d{1,6} '(?P<text>[A-Za-z /-]{1,80})'",
        summary="CUDA error in {file}: {text}",
    ),
    _oom("memory mapping failed with OOM", role=Role.VICTIM, severity=Severity.HINT, summary=summaries.GPU_NEARLY_FULL),
    _error("cuda runtime error (", then=r"(?!2\))(?P<code>\d{1,4})\)", summary="CUDA error {code}"),
    _oom("cuda runtime error (", then=r"2\)"),
    _error("an illegal memory access was", summary="CUDA error: an illegal memory access was encountered"),
    _error(
        "CUDA warning: ",
        then=f"(?P<text>{KERNEL_FAULTS})",
        summary="CUDA error: {text}",
        even_as_warning=True,
    ),
    _error("cuDNN error: ", then=r"(?P<text>CUDNN_[A-Z_]{1,50})(?<!ALLOC_FAILED)\b", summary="cuDNN error: {text}"),
    _error("], thread: [", then=r"[\d,]{5,20}\] Assertion", summary="CUDA error: device-side assert triggered"),
    _error("cuBLAS Error: ", summary="a cuBLAS call failed"),
    _error("No CUDA GPUs are available", summary=summaries.NO_GPU),
    _error("Error: Unexpected error from cudaGetDeviceCount", summary="CUDA could not start"),
    _error("Error: CUDA unknown error", summary="CUDA could not start"),
    _error("Error: CUDA driver initialization failed", summary="CUDA could not start"),
    _error("aborting with error", then=" ?: HSA_STATUS_ERROR", summary="ROCm aborted a queue"),
    _hardware("HW Exception by GPU", summary="a GPU hung"),
    _error("Memory access fault by GPU", summary="a GPU memory access fault"),
)
