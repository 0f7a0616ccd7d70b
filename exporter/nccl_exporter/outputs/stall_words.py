"""A node's own verdict in words, for `status` and the incident record."""

from nccl_exporter.blame import Reason
from nccl_exporter.live.snapshot import JobView, RankView, Stall
from nccl_exporter.text import name_ranks, printable, rank_ranges

_DEEDS = {
    Reason.MISMATCH: "made a different call",
    Reason.GPU_NOT_STARTED: "has a GPU that never reached the collective",
    Reason.LEFT_BEHIND: "is left behind in collectives that its peers have completed",
    Reason.HARDWARE: "has a GPU that broke down",
}


def describe_wait(rank: RankView) -> str:
    if not rank.waits:
        return "an operation that cannot be seen"
    wait = rank.waits[0]
    if wait.seq is not None:
        return printable(f"{wait.op or 'a collective'} {wait.seq} of group {wait.group}")
    if len(wait.peers) > 1:
        return f"a batch of sends and receives with ranks {rank_ranges(wait.peers)}"
    if wait.peers:
        return f"{wait.op} {'to' if wait.op == 'send' else 'from'} rank {wait.peers[0]}"
    return wait.op or "an operation that cannot be seen"


def describe_suspects(job: JobView, stall: Stall) -> list[str]:
    deed = _DEEDS.get(stall.verdict.reason)
    return [f"{each.device} {each.what}" for each in stall.verdict.breakdowns] + [
        f"rank {rank.rank} {deed}" if deed else f"rank {rank.rank} is {rank.state}" + _at(rank.frame)
        for rank in job.ranks
        if rank.rank in stall.suspects
    ]


def describe_sides(stall: Stall) -> list[str]:
    return [
        f"{name_ranks(side.ranks)} called {call.call or 'a collective'} as {call.seq} of group "
        f"{printable(call.group or '')}{_at(call.line)}"
        for side in stall.verdict.sides
        for call in [side.call]
    ]


def _at(line: str) -> str:
    return f" at {line}" if line else ""
