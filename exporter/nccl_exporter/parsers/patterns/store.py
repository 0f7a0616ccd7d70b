"""PyTorch's TCP store and torchrun's rendezvous: TCPStore.cpp, socket.cpp and elastic/rendezvous."""

from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Fault, Role, Severity
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Rule, fault, is_source_code


def _no_unique_id(found: Match, context: Context) -> Fault | None:
    """A group's first rank makes the id. That is global rank 0 if the printer has the same number in both."""
    if is_source_code(context.head):
        return None
    rank, timed_out = context.where["rank"], found["timeout"] is not None
    in_world = rank is None or context.head.endswith(b"[%d] " % rank)
    return Fault(
        cause=Cause.RENDEZVOUS_FAILURE,
        role=Role.WITNESS if timed_out else Role.VICTIM,
        severity=Severity.ERROR,
        summary="a group's first rank never sent NCCL's id" if timed_out else "the connection to the store was lost",
        blames=(0,) if timed_out and in_world and found["key"] == b"0" else (),
        from_trainer=True,
        **context.where,
    )


_store = partial(fault, cause=Cause.RENDEZVOUS_FAILURE, from_trainer=True)
_failed = partial(_store, role=Role.WITNESS)
_late = partial(_failed, summary="not every rank joined in time")
_no_route = partial(_failed, summary="the store could not be reached")
# The store lives in one process, so these follow that process's end, whatever ended it.
_gone = partial(_store, role=Role.VICTIM, summary="the connection to the store was lost")

RULES = (
    _failed(
        "wait timeout after ",
        then=r"\d{1,15}ms, keys: /?default_pg/0//cpu//0/(?P<blames>\d{1,7})(?![\w/])",
        summary="rank {blames} never published its address",
    ),
    _late("wait timeout after ", then=r"\d{1,15}ms, keys"),
    _late("seconds waiting for clients"),
    _late("Timed out initializing process group"),
    _late("Socket Timeout"),
    _late("RendezvousTimeoutError", then=r"(?![\w(])"),
    Rule(
        "is setting up NCCL communicator",
        r"(?:.{0,120}?by key '(?P<key>[^']{0,40})'.{0,80}?got error: (?P<timeout>.{0,30}?[Tt]imeout)?)?",
        _no_unique_id,
    ),
    _late("Timeout waiting for key: "),
    _no_route("client socket has timed out after"),
    _no_route("client socket has failed to connect to any"),
    _no_route("connect() timed out"),
    _no_route("RuntimeError: Connection refused"),
    _no_route("network addresses of (", then=r".{0,300}cannot be retrieved", role=Role.VICTIM, severity=Severity.HINT),
    _no_route("RendezvousConnectionError", then=r"(?::|\s*$)", role=Role.VICTIM),
    _failed("server socket has failed to listen on any", summary=summaries.PORT_IN_USE),
    _failed("RuntimeError: Address already in use", summary=summaries.PORT_IN_USE),
    _failed("code: -98, name: EADDRINUSE", summary=summaries.PORT_IN_USE),
    _failed("Ping failed, invalid ", summary="the store gave an unexpected reply"),
    _failed("Stop_waiting response is expected", summary="the store gave an unexpected reply"),
    _failed("Error initializing torch.distributed using", summary="the rendezvous settings are incomplete"),
    _failed("RendezvousStateError", then=":", summary="the rendezvous state is corrupt"),
    _store("RendezvousClosedError", then=r"(?![\w(])", role=Role.VICTIM, summary="the rendezvous was closed"),
    _store("DistStoreError: ", role=Role.VICTIM, summary="a store operation failed"),
    _gone("DistNetworkError: "),
    _gone("RuntimeError: Connection reset by peer"),
    _gone("RuntimeError: Broken pipe"),
    _gone("ailed to recv, got 0 bytes"),
    _gone("recvValue failed on", severity=Severity.HINT),
    _gone("sendBytes failed on", severity=Severity.HINT),
    # Ranks print these each second for as long as they outlive the store's rank, at a normal end too.
    _gone('Failed to check the "should dump" flag', severity=Severity.HINT),
    _gone("TCPStore check for dump key", severity=Severity.HINT),
    _gone("failed to send a keep-alive heartbeat", severity=Severity.HINT),
    _late("waitForInput: socket", role=Role.VICTIM, severity=Severity.HINT),
)
