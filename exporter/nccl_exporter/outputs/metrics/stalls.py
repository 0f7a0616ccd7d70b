"""The samples that exist only while ranks make no progress: this node's evidence, in the form that the rules join."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from nccl_exporter import blame
from nccl_exporter.blame import JobEvidence, Sign
from nccl_exporter.events.positions import Collective
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.own_verdict import UNSURE_WAITS, shortest_timeout
from nccl_exporter.live.snapshot import JobView, Stall
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.base import Sample
from nccl_exporter.text import printable

_COUNTED = {Sign.WAITING, Sign.STARTED, *UNSURE_WAITS}
_LISTED = {Sign.UNSTARTED, Sign.UNWATCHED, Sign.COMPUTING, Sign.LATE}
_CALLS_PER_RANK, _ORDERS_PER_JOB = 8, 256


def samples(job: JobView, node: str) -> Iterator[Sample]:
    if job.evidence:
        yield from _halted(job, node)
        yield from _signs(job, job.evidence, node)
        for found in blame.timely_breakdowns(job.evidence).values():
            for breakdown, rank in found:
                yield (
                    m.BREAKDOWN,
                    (*job.key, "" if rank is None else str(rank), node, breakdown.device, breakdown.what),
                    1,
                )
    if job.evidence and job.stall:
        yield from _verdict(job, job.stall, node)
        yield from _awaited(job, job.evidence, node)
        yield from _calls(job, job.evidence, node)


def _halted(job: JobView, node: str) -> Iterator[Sample]:
    for rank in job.ranks:
        labels = (*job.key, str(rank.rank), node)
        if rank.rank in job.halted:
            yield m.HALTED, (*labels, rank.state.value, rank.basis, rank.fault, rank.frame), 1
        for group in rank.groups if rank.rank in job.halted or Sign.COMPUTING in rank.signs else ():
            yield m.HALTED_SEQNUM, (*labels, printable(group.name), rank.state.value), group.completed or 0


def _signs(job: JobView, evidence: JobEvidence, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    counts = Counter[str](sign for rank in job.ranks for sign in rank.signs & _COUNTED)
    counts["waiting_unseen"] = sum(rank.waits_unseen for rank in evidence.ranks)
    counts["start_unseen"] = sum(rank.hides_starts and Sign.WAITING in rank.signs for rank in job.ranks)
    counts["hardware_unseen"] = len(job.ranks) * bool(blame.unwatched_nodes(evidence))
    for sign, count in sorted((+counts).items()):
        yield m.SIGN_RANKS, (*here, sign), count
    for view, rank in zip(job.ranks, evidence.ranks, strict=True):
        for sign in sorted(rank.signs & _LISTED):
            if sign is not Sign.COMPUTING or rank.shows(sign):
                yield m.SIGN, (*job.key, str(rank.rank), node, sign, view.basis, view.fault, view.frame), 1
        for group, seq in blame.uncounted(rank).items():
            yield m.UNCOUNTED_SEQNUM, (*job.key, str(rank.rank), node, printable(group)), seq
    if unsure := [rank for rank in job.ranks if rank.signs & UNSURE_WAITS]:
        yield m.UNSURE_WAIT_START, here, min(rank.quiet_since or rank.started for rank in unsure)
        yield m.UNSURE_WAIT_TIMEOUT, here, shortest_timeout(unsure)


def _verdict(job: JobView, stall: Stall, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    yield m.STALL_START, here, stall.since
    yield m.STALL_TIMEOUT, here, stall.timeout
    yield m.STALL_CAUSE, (*here, stall.cause), 1
    for rank in job.ranks:
        if rank.rank in stall.suspects:
            cause = rank.state.value if rank.rank in job.halted else stall.cause
            yield m.STALL_SUSPECT, (*job.key, str(rank.rank), node, cause), 1


def _awaited(job: JobView, evidence: JobEvidence, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    awaited = blame.Awaited(wait for rank in job.ranks for wait in rank.waits)
    for metric, seqs in ((m.AWAITED_SEQNUM, awaited.seqs), (m.REACHED_SEQNUM, blame.completed_by_any(evidence))):
        for group, seq in sorted(seqs.items()):
            yield metric, (*here, printable(group)), seq
    for metric, peers in ((m.AWAITED_PEER, awaited.peers), (m.AWAITED_BATCH_PEER, awaited.batch_peers)):
        for peer in sorted(peers):
            yield metric, (*job.key, str(peer), node), 1
    waiting = Counter(
        (next((wait.op for wait in rank.waits if wait.op), "unknown"), rank.basis)
        for rank in job.ranks
        if rank.state is RankState.WAITING
    )
    for op_and_basis, count in sorted(waiting.items()):
        yield m.WAITING_RANKS, (*here, *op_and_basis), count


def _calls(job: JobView, evidence: JobEvidence, node: str) -> Iterator[Sample]:
    orders: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for rank in evidence.ranks:
        earliest = blame.earliest_calls(rank)
        calls = {(each.group, each.seq): each for each in rank.waits if each.op and each.group and each.seq is not None}
        for collective, wait in sorted(calls.items(), key=lambda call: call[1].order or 0)[:_CALLS_PER_RANK]:
            call = (_name(collective), "first" if collective in earliest else "later", wait.op, wait.shape, wait.line)
            yield m.CALL, (*job.key, str(rank.rank), node, *call), evidence.group_sizes.get(collective[0])
        for first, then in blame.call_orders(rank):
            orders[tuple(map(_name, sorted((first, then))))].add(1 if first < then else -1)
    for pair, directions in sorted(orders.items())[:_ORDERS_PER_JOB]:
        yield m.CALL_ORDER, (*job.key, node, *pair), sum(directions)


def _name(collective: Collective) -> str:
    group, seq = collective
    return f"{seq} of group {printable(group)}"
