"""The samples that exist only while ranks make no progress: this node's evidence, in the form that the rules join."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from nccl_exporter.blame import Kind, Sign
from nccl_exporter.blame.calls import call_orders, earliest_calls
from nccl_exporter.blame.evidence import UNSURE_WAITS, shortest_timeout
from nccl_exporter.blame.excuses import ASSUMED_TIMEOUT, excuses_of, feed_seconds_left, timeout_of
from nccl_exporter.blame.failures import current_failures
from nccl_exporter.blame.halted import Awaited, halted_on_this_node
from nccl_exporter.blame.hardware import timely_breakdowns, unwatched_nodes
from nccl_exporter.blame.left_behind import completed_by_any, uncounted
from nccl_exporter.blame.whose_fault import fault_of_rank
from nccl_exporter.events.positions import Collective
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.outputs import words
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.base import Sample
from nccl_exporter.text import printable

_COUNTED = {Sign.WAITING, Sign.STARTED, *UNSURE_WAITS}
_LISTED = {Sign.UNSTARTED, Sign.UNWATCHED, Sign.COMPUTING, Sign.LATE}
_CALLS_PER_RANK, _ORDERS_PER_JOB, _LONGEST_CYCLE = 8, 256, 16
# The rules must see a wait for this long before they page for it at half the timeout.
_SPIN_LEAD = 55.0


def samples(job: JobView, node: str) -> Iterator[Sample]:
    yield from _excuses(job, node)
    if not job.evidence.has_signs:
        return
    yield from _ranks(job, node)
    yield from _signs(job, node)
    for breakdown, rank in timely_breakdowns(job.evidence).get(node, ()):
        yield m.BREAKDOWN, (*job.key, "" if rank is None else str(rank), node, breakdown.device, breakdown.what), 1
    if job.is_stalled or job.evidence.waiting:
        yield from _verdict(job, node)
        yield from _awaited(job, node)
        yield from _calls(job, node)
        yield from _orders(job, node)


def _excuses(job: JobView, node: str) -> Iterator[Sample]:
    for rank in job.ranks:
        labels = (*job.key, str(rank.rank), node)
        for excuse in excuses_of(rank):
            yield m.EXCUSED, (*labels, excuse, rank.line), rank.stood_still
        yield m.LONGEST_WAIT, labels, rank.longest_wait or None
    if waiters := [rank for rank in job.ranks if Sign.WAITING in rank.signs]:
        yield m.FEED_LEFT, (*job.key, node), round(feed_seconds_left(waiters), 1)


def _ranks(job: JobView, node: str) -> Iterator[Sample]:
    halted, failures = halted_on_this_node(job.evidence), current_failures(job.evidence)
    for rank in job.ranks:
        labels, state = (*job.key, str(rank.rank), node), str(rank.state)
        details = rank.basis, fault_of_rank(rank, failures), rank.line
        if rank.rank in halted:
            yield m.HALTED, (*labels, state, *details), 1
        if rank.rank in halted or Sign.COMPUTING in rank.signs:
            for group in rank.groups:
                yield m.HALTED_SEQNUM, (*labels, printable(group.name), state), group.completed or 0
        for sign in sorted(rank.signs & _LISTED):
            if sign is not Sign.COMPUTING or rank.shows(sign):
                yield m.SIGN, (*labels, sign, *details), 1
        for name, seq in uncounted(rank).items():
            yield m.UNCOUNTED_SEQNUM, (*labels, printable(name)), seq


def _signs(job: JobView, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    counts = Counter[str](sign for rank in job.ranks for sign in rank.signs & _COUNTED)
    counts["waiting_unseen"] = sum(rank.waits_unseen for rank in job.ranks)
    counts["start_unseen"] = sum(rank.hides_starts and Sign.WAITING in rank.signs for rank in job.ranks)
    counts["spinning_long"] = sum(
        Sign.SPINNING in rank.signs and rank.stood_still >= (rank.timeout or ASSUMED_TIMEOUT) / 2 - _SPIN_LEAD
        for rank in job.ranks
    )
    counts["hardware_unseen"] = len(job.ranks) if unwatched_nodes(job.evidence) else 0
    for sign, count in sorted((+counts).items()):
        yield m.SIGN_RANKS, (*here, sign), count
    if unsure := [rank for rank in job.ranks if rank.signs & UNSURE_WAITS]:
        yield m.UNSURE_WAIT_START, here, min(rank.still_since for rank in unsure)
        # The default group's timeout may not be this wait's. It delays no page that an assumed one would send.
        timeout, all_spin = timeout_of(unsure), all(Sign.SPINNING in rank.signs for rank in job.ranks)
        stands_in = all_spin or (timeout is not None and timeout < ASSUMED_TIMEOUT)
        yield m.UNSURE_WAIT_TIMEOUT, here, timeout if stands_in else shortest_timeout(unsure)


def _verdict(job: JobView, node: str) -> Iterator[Sample]:
    here, verdict = (*job.key, node), job.verdict
    yield m.STALL_START, here, job.stalled_since
    yield m.STALL_TIMEOUT, here, shortest_timeout(job.waiters)
    yield m.STALL_CAUSE, (*here, verdict.stall_cause), 1
    if verdict.kind is Kind.CYCLE:
        for place, text in enumerate(words.describe_cycle(verdict.sides)[:_LONGEST_CYCLE]):
            yield m.CYCLE, (*here, f"{place:02}", printable(text, 500)), 1
    for rank in job.evidence.select(verdict.suspects):
        yield m.STALL_SUSPECT, (*job.key, str(rank.rank), node, verdict.kind.row.label or str(rank.state)), 1


def _awaited(job: JobView, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    awaited = Awaited(wait for rank in job.ranks for wait in rank.waits)
    for metric, seqs in ((m.AWAITED_SEQNUM, awaited.seqs), (m.REACHED_SEQNUM, completed_by_any(job.evidence))):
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


def _calls(job: JobView, node: str) -> Iterator[Sample]:
    for rank in job.ranks:
        earliest = earliest_calls(rank)
        calls = {(each.group, each.seq): each for each in rank.waits if each.op and each.group and each.seq is not None}
        for collective, wait in sorted(calls.items(), key=lambda call: call[1].order or 0)[:_CALLS_PER_RANK]:
            call = (_name(collective), "first" if collective in earliest else "later", wait.op, wait.shape, wait.line)
            yield m.CALL, (*job.key, str(rank.rank), node, *call), job.evidence.group_sizes.get(collective[0])
            if wait.group_title and collective in earliest:
                yield m.CALL_GROUP, (*job.key, node, _name(collective), wait.group_title), 1


def _orders(job: JobView, node: str) -> Iterator[Sample]:
    orders: dict[tuple[Collective, ...], set[int]] = defaultdict(set)
    for rank in job.ranks:
        for first, then in call_orders(rank):
            orders[tuple(sorted((first, then)))].add(1 if first < then else -1)
    members_here = Counter(group.name for rank in job.ranks for group in rank.groups)
    local = {name for name, count in members_here.items() if count == job.evidence.group_sizes.get(name)}
    # No other node can have the opposite order in a group whose members are all here.
    telling = (
        (tuple(map(_name, pair)), sum(directions))
        for pair, directions in orders.items()
        if len(directions) > 1 or local.isdisjoint(group for group, _ in pair)
    )
    for names, direction in sorted(telling)[:_ORDERS_PER_JOB]:
        yield m.CALL_ORDER, (*job.key, node, *names), direction


def _name(collective: Collective) -> str:
    group, seq = collective
    return f"{seq} of group {printable(group)}"
