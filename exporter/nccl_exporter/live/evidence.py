"""This node's ranks, as evidence."""

from collections.abc import Sequence

from msgspec.structs import replace

from nccl_exporter.blame import Exit, JobEvidence, RankEvidence, Sign
from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.events.probe import Pending
from nccl_exporter.events.ranks import Basis
from nccl_exporter.live.snapshot import RankView
from nccl_exporter.parsers.frames import calling_line
from nccl_exporter.state.node import NodeState
from nccl_exporter.text import printable


def wait_of(pending: Pending) -> Wait:
    count, _, dtype = (pending.shape or "").partition(" ")
    # The first probes gave a size in bytes, which cannot be compared with what their peers may give.
    has_shape = count.isascii() and count.isdigit() and len(count) < 20 and dtype not in ("", "bytes")
    return Wait(
        op="" if pending.op == "unknown" else op_label(pending.op),
        group=pending.group,
        seq=pending.seq,
        peers=pending.batch_peers if pending.peer is None else (pending.peer,),
        elements=int(count) if has_shape else None,
        dtype=printable(dtype, 20) if has_shape else None,
        timeout=pending.timeout,
        started=pending.started,
        order=pending.order,
        line=calling_line(pending.frames),
    )


def evidence_of(ranks: Sequence[RankView], node: str, world_size: int, mixes_worlds: bool) -> JobEvidence:
    return JobEvidence(
        ranks=tuple(_rank(rank, node) for rank in ranks),
        world_size=world_size,
        mixes_worlds=mixes_worlds,
        group_sizes={group.name: group.size for rank in ranks for group in rank.groups},
    )


def breakdowns_of(state: NodeState) -> tuple[Breakdown, ...]:
    return *state.ports.breakdowns(), *state.gpus.breakdowns()


def with_hardware(evidence: JobEvidence, state: NodeState) -> JobEvidence:
    node, breakdowns = state.node, breakdowns_of(state)
    return replace(
        evidence, breakdowns={node: breakdowns} if breakdowns else {}, watched_since={node: state.ports.watched_since}
    )


def _rank(rank: RankView, node: str) -> RankEvidence:
    # Its next calls come after its waits only if those hold up its GPU's queue or its main thread, and not some other.
    is_held_up = any(wait.order is not None for wait in rank.waits) or bool(rank.waits and rank.main_thread_waits)
    positions = {
        each.name: Position(
            (each.enqueued or 0) if is_held_up or Sign.UNWATCHED in rank.signs else None, each.completed or 0
        )
        for each in rank.groups
    }
    return RankEvidence(
        rank=rank.rank,
        node=node,
        signs=rank.signs,
        positions=positions if rank.basis is Basis.PROBE else None,
        waits=rank.waits,
        exit=None if rank.ended is None else Exit(rank.ended, rank.exit_code),
        quiet_since=rank.quiet_since,
        gpu_uuid=rank.gpu_uuid,
    )
