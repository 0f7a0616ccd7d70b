"""Gloo's transport errors, and PyTorch's monitored barrier (ProcessGroupGloo.cpp)."""

from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Role, Stage, Timeout
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Rule, fault, milestone


def _timeout(found: Match, context: Context) -> Timeout:
    return Timeout(timeout_ms=int(found["timeout"]), **context.where)


_gloo = partial(fault, from_trainer=True)
_peer_gone = partial(_gloo, cause=Cause.NETWORK_ERROR, role=Role.VICTIM, summary="gloo lost its connection to a peer")
_waited = partial(_gloo, cause=Cause.COLLECTIVE_TIMEOUT, role=Role.WITNESS, summary="a gloo operation timed out")
_no_mesh = partial(_gloo, cause=Cause.RENDEZVOUS_FAILURE, role=Role.WITNESS, summary=summaries.NO_GLOO_MESH)

RULES = (
    Rule("Timed out waiting ", r"(?P<timeout>\d{1,15})ms for (?:recv|send)", _timeout),
    _peer_gone("Connection closed by peer ["),
    _peer_gone("] Read error ["),
    _peer_gone("] writev ["),
    # An operation that times out closes all of its own process's pairs with this.
    _waited("Application timeout caused pair closure"),
    _waited("] Read timeout ["),
    _waited("] Write timeout ["),
    _peer_gone("pair.cc:", then=r"\d{1,5}\] (?:Connection reset|Socket (?:unexpectedly )?closed|Broken pipe)"),
    _no_mesh("] Connect timeout ["),
    _no_mesh("] Wait timeout for key(s): "),
    _no_mesh("ss1.ss_family == ss2.ss_family"),
    _no_mesh("Gloo connectFullMesh failed"),
    _no_mesh("] connect [", then=r"[\w.:]{1,45}\]:\d"),
    _no_mesh("Unable to find address for: "),
    _gloo("op.preamble.length <= op.nbytes", Cause.COLLECTIVE_MISMATCH, Role.WITNESS, "ranks disagree on a size"),
    *(
        _gloo(
            literal,
            Cause.COLLECTIVE_TIMEOUT,
            Role.WITNESS,
            "a monitored barrier lists ranks that did not reach it",
            then=r"(?P<blames>[\d, ]{1,900}) failed to pass monitoredBarrier",
        )
        for literal in ("]: Rank ", "]: Ranks ")
    ),
    _gloo("successfully reached monitoredBarrier", Cause.COLLECTIVE_TIMEOUT, Role.VICTIM, "a monitored barrier failed"),
    milestone("[Gloo] Rank ", Stage.CONNECTED),
)
