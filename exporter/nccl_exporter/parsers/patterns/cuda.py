"""CUDA and ROCm errors as PyTorch words them (c10/cuda), and the NVIDIA driver's kernel messages."""

from functools import partial

from nccl_exporter.events.logs import Cause, Role, Severity
from nccl_exporter.parsers.patterns.rules import fault

_oom = partial(fault, cause=Cause.CUDA_OOM, role=Role.ORIGIN, summary="ran out of GPU memory")
_error = partial(fault, cause=Cause.CUDA_ERROR, role=Role.ORIGIN)
_hardware = partial(fault, cause=Cause.GPU_FAULT, role=Role.ORIGIN, severity=Severity.FATAL)
_xid = partial(fault, "NVRM: Xid (", role=Role.WITNESS, summary="Xid {code} on GPU {address}")
_XID = r"(?:PCI:)?(?P<address>[0-9a-fA-F:.]{7,16})[^)]{0,40}\): (?P<code>%s),"
# The runtime's own strings are words alone, so stopping at anything else keeps a job's text out.
_TEXT = r"(?P<text>[A-Za-z_-]{1,40}(?: (?!CUDA|Search|Compile|For|when)[A-Za-z_/-]{1,20}){0,9})"

RULES = (
    _oom("CUDA out of memory"),
    _oom("HIP out of memory"),
    _oom("CUBLAS_STATUS_ALLOC_FAILED"),
    _oom("CUDNN_STATUS_ALLOC_FAILED"),
    _oom("CUDA_ERROR_OUT_OF_MEMORY"),
    _oom("cudaErrorMemoryAllocation"),
    _hardware("uncorrectable ECC error", then=" (?:encountered|detected)", summary="uncorrectable ECC error"),
    _hardware("uncorrectable NVLink error", summary="uncorrectable NVLink error"),
    _hardware("over nvlink or a hardware error", role=Role.WITNESS, summary="a GPU could not reach a peer's memory"),
    _hardware("fallen off the bus", role=Role.WITNESS, summary="a GPU fell off the bus"),
    _hardware("GPU is lost", role=Role.WITNESS, summary="a GPU is lost"),
    _hardware("the device handle for GPU", then=r".{0,30}Unknown Error", role=Role.WITNESS, summary="a GPU is lost"),
    _hardware("SXid (PCI:", then=r"[^)]{0,40}\): (?P<code>\d{1,6}), Fatal", summary="fatal NVSwitch SXid {code}"),
    _xid(Cause.CUDA_ERROR, then=_XID % "13|31|43|69"),
    _xid(Cause.GPU_FAULT, then=_XID % "45|63|92|121|137", role=Role.VICTIM, severity=Severity.HINT),
    _xid(Cause.GPU_FAULT, then=_XID % "14[4-9]|150" + ".{0,80}Nonfatal", role=Role.VICTIM, severity=Severity.HINT),
    _xid(Cause.GPU_FAULT, then=_XID % r"\d{1,3}", severity=Severity.FATAL),
    *(
        rule
        for literal in ("CUDA error: ", "HIP error: ", "CUDA driver error: ", "Triton Error [CUDA]: ", "CUDA Error: ")
        for rule in (
            _oom(literal, then="out of memory"),
            _error(
                literal,
                then="(?!uncorrectable|Invalid access of peer|CUBLAS_STATUS_ALLOC)" + _TEXT,
                summary="CUDA error: {text}",
            ),
        )
    ),
    _error("cuda runtime error (", then=r"(?!2\))(?P<code>\d{1,4})\)", summary="CUDA error {code}"),
    _oom("cuda runtime error (", then=r"2\)"),
    _error("an illegal memory access was", summary="CUDA error: an illegal memory access was encountered"),
    _error("cuDNN error: ", then=r"(?P<text>CUDNN_[A-Z_]{1,50})(?<!ALLOC_FAILED)\b", summary="cuDNN error: {text}"),
    _error("], thread: [", then=r"[\d,]{5,20}\] Assertion", summary="CUDA error: device-side assert triggered"),
    _error("Memory access fault by GPU", summary="a GPU memory access fault"),
)
