"""NCCL's debug log, its network plugins, and the errors that PyTorch raises from it (NCCLUtils.cpp).

Only listed warnings count: NCCL warns of much that it then works around.
"""

from functools import partial

from msgspec.structs import replace

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, CollectiveTimed, Fault, Link, Role, Severity, Stage, Trait, Transport
from nccl_exporter.parsers.inspector import parse_inspector_line
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.cuda import KERNEL_FAULTS
from nccl_exporter.parsers.patterns.rules import Repeats, Rule, fault, milestone


def _transport(found: Match, context: Context) -> Transport:
    name = found["name"].lower()
    kinds = ((b"ib", "ib"), (b"socket", "socket"), (b"aws", "efa"), (b"libfabric", "efa"), (b"ofi", "efa"))
    return Transport(name=next((kind for lead, kind in kinds if name.startswith(lead)), "other"), **context.where)


def _inspector(found: Match, context: Context) -> CollectiveTimed | None:
    # A verbose record is longer than the part of a line that patterns see.
    text, start = found.string, found.start() - len(_INSPECTOR)
    end = text.find(b"\n", start, start + _INSPECTOR_BYTES)
    return parse_inspector_line(text[start : end if end >= 0 else start + _INSPECTOR_BYTES], context.where["line"])


_INSPECTOR = '{"header":'
_INSPECTOR_BYTES = 16_384
_nccl = partial(fault, from_trainer=True)
_network = partial(_nccl, cause=Cause.NETWORK_ERROR, role=Role.WITNESS)
_peer_gone = partial(_nccl, cause=Cause.NETWORK_ERROR, role=Role.VICTIM, summary="NCCL lost its connection to a peer")
_setup = partial(_nccl, cause=Cause.NCCL_ERROR, role=Role.WITNESS)
_vague = partial(_nccl, cause=Cause.NCCL_ERROR, role=Role.VICTIM)
_mismatch = partial(_nccl, cause=Cause.COLLECTIVE_MISMATCH, role=Role.WITNESS, summary="ranks disagree on a size")
_unreachable = partial(_network, summary=summaries.NO_PEER)
_no_memory = partial(_nccl, cause=Cause.CUDA_OOM, role=Role.ORIGIN, summary=summaries.NCCL_NO_GPU_MEMORY)
_HINT = Severity.HINT
_no_plugin = partial(_network, summary=summaries.NO_EFA, severity=_HINT, trait=Trait.HAS_FALLBACK)


def _failed_transfer() -> Rule:
    then = (
        r" (?P<peer>[\w.:%-]{1,80})\S{0,20} with (?:error |status=(?:\w{1,40}\()?)(?P<status>\d{1,3})"
        r"(?:[^\n]{0,300}? hca (?P<adapter>\w{1,64}))?"
    )
    plain = _network("Got completion from peer", then=then, summary="failed with status {status}")

    def build(found: Match, context: Context) -> Fault | None:
        event = plain.build(found, context)
        if not isinstance(event, Fault):
            return None
        link = Link(found["peer"].decode(), (found["adapter"] or b"").decode())
        ends = f"with {link.peer}" + (f" on {link.adapter}" if link.adapter else "")
        return replace(event, link=link, summary=f"{summaries.TRANSFER}{ends} {event.summary}")

    return Rule("Got completion from peer", then, build)


RULES = (
    Rule(_INSPECTOR, "", _inspector, repeats=Repeats.COUNT),
    Rule("NCCL INFO Using network ", r"(?P<name>\w{1,32})", _transport),
    milestone("NCCL version ", Stage.SET_UP, then=r"[\d.]{3,12}\+"),
    milestone(" nranks ", Stage.CONNECTED, then=r"(?P<world_size>\d{1,7}) cudaDev .{0,200}Init COMPLETE"),
    _failed_transfer(),
    _network("Got completion ", then="from peer|with error", summary=summaries.TRANSFER + "failed"),
    _network("Got CQE with error", summary=summaries.TRANSFER + "failed"),
    _network("async fatal event", summary="an InfiniBand adapter or queue failed"),
    _network(
        "Got async e", then=r"(?:rror e)?vent ?: port error", summary="an InfiniBand port went down", severity=_HINT
    ),
    _network("communicator encountered a fatal error", summary="an InfiniBand adapter or queue failed"),
    _network("Call to ibv_", then=r"(?P<call>modify_qp)\w{0,9} failed", summary="ibv_{call} failed"),
    _setup("Call to ibv_", then=r"(?P<call>reg_mr|create_qp|create_cq)\w{0,9} failed", summary="ibv_{call} failed"),
    _network("completed with error", then=r"\. RC:|: err: ", summary="an EFA (libfabric) request failed"),
    _network(
        "WARN NET/OFI ",
        then="Couldn't (?:open|allocate|bind|enable)|Call to fi_getname|Unable to (?:register memory|insert|allocate)"
        "|Could not (?:allocate|register)|Initializing (?:control )?rail|GDR support reported",
        summary=summaries.NO_EFA_CONNECTION,
        trait=Trait.HAS_FALLBACK,
    ),
    _network(
        "WARN NET/OFI ",
        then="Unable to (?:retrieve completion|read from fi_cq|post |issue read)|Could not send|Error posting"
        r"|Failed to p(?:ost|rocess CQ)|fi_\w{1,20} (?:\(eager\) )?failed[; ](?:with)? RC",
        summary="an EFA (libfabric) request failed",
    ),
    _no_plugin("aws-ofi-nccl initialization failed"),
    _no_plugin(
        "WARN NET/OFI ",
        then="Failed to initialize|Unable to find a protocol|Only EFA provider|No eligible providers|OFI fi_getinfo"
        "|Unable to (?:open|create|get|set|query)|Failed to (?:get|create|set|configure)|Could not configure",
    ),
    _unreachable("onnect to ", then=r"\S{1,80}<\d{1,5}> (?:failed|returned .{0,80}exceeded)"),
    _unreachable("socketPollConnect", then=r".{0,120}(?:No route to host|timed out|exceeded|returned 1,)"),
    _unreachable("WARN Call to connect timeout"),
    _network("no socket interface found", summary=summaries.NO_INTERFACE),
    _peer_gone("Connection closed by remote peer"),
    _peer_gone("Call to recv from "),
    _peer_gone("Call to recv failed"),
    _peer_gone("Call to send to "),
    _peer_gone("Socket recv failed while polling"),
    _peer_gone("ncclRemoteError"),
    _peer_gone("remote process exited or there was a network error"),
    _setup("shared memory segment", then=r" \S{0,80}nccl", summary=summaries.NO_SHARED_MEMORY),
    _setup("failed to extend /dev/shm", summary="/dev/shm is too small for NCCL"),
    _setup("posix_fallocate failed", summary="/dev/shm is too small for NCCL"),
    _setup("Duplicate GPU detected", summary=summaries.SAME_GPU),
    _setup("Multiple Ranks are using the same GPU", summary=summaries.SAME_GPU),
    _setup("Mismatched NCCL version detected", summary="ranks run different NCCL versions"),
    _setup("mismatch in rank count from procs", summary="ranks disagree on the size of the job"),
    _setup("failed to open CUDA IPC handle", summary=summaries.NO_PEER_MAPPING),
    _setup("Failed to bind NVLink SHARP", summary="NCCL could not set up NVLink SHARP"),
    _setup("WARN Error: network ", then=r"\w{1,32} not found", summary=summaries.NO_NAMED_NETWORK),
    _setup(
        "is available but not ",
        then=r"(?:working|supported) on this system",
        summary="NVLink between nodes does not work",
    ),
    _setup("no algorithm/protocol available", summary=summaries.NO_ALGORITHM),
    _setup("Failed to initialize any NET plugin", summary=summaries.NO_NETWORK),
    _setup("P2P is disabled between NVLINK", summary="peer access is off between GPUs that NVLink joins"),
    _setup("Detected mixed local ", then="(?:Coll)?Net device", summary="ranks have different numbers of adapters"),
    _network("to connect incompatible devices", summary="the adapters are of different link types"),
    _network("device is incompatible with the local", summary="the adapters are of different link types"),
    _vague("Failed to execute operation ", then="Connect|Setup", summary="NCCL could not set up a connection"),
    _mismatch("essage truncated : receiv"),
    _mismatch("collective mismatch error"),
    _no_memory("Cuda failure ", then=r"(?:2 )?'out of memory'"),
    _no_memory("Failed to CUDA calloc"),
    _nccl(
        "Cuda failure ",
        Cause.CUDA_ERROR,
        Role.ORIGIN,
        "CUDA error: {text}",
        then=rf"(?:\d{{1,4}} )?'(?P<text>{KERNEL_FAULTS})'",
    ),
    _setup(
        "Cuda failure ", then=r"(?:\d{1,4} )?'(?P<text>[A-Za-z /-]{1,80})'", summary="NCCL's CUDA call failed: {text}"
    ),
    _setup("ncclInvalidUsage", summary="NCCL reported invalid usage"),
    _setup("ncclInvalidArgument", summary="NCCL reported an invalid argument"),
    _vague("ncclUnhandledCudaError", summary="a CUDA call failed inside NCCL"),
    _vague("ncclSystemError", summary="a system call failed inside NCCL"),
    _vague("ncclInternalError", summary="NCCL reported an internal error"),
    _vague("NCCL error", then=r" in: |: ", summary="an NCCL call failed"),
    _vague("NCCL Error ", then=r"\d", summary="an NCCL call failed"),
    _vague("HCCL error", then=r" in: ", summary="an HCCL call failed"),
    _vague("Test NCCL failure", summary="an NCCL call failed"),
)
