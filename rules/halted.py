"""Halted ranks, which exits count, and who is waited for. It mirrors blame/halted.py."""

from nccl_exporter.blame import Kind
from nccl_exporter.blame.excuses import Excuse
from rules.clocks import corrected
from rules.excuses import offered
from rules.labels import JOB, SUSPECT, current
from rules.model import Comment, Entry, Heading, Record

_EXITS = corrected("nccl_rank_exit_timestamp_seconds")
_HALTED = f"""(
            nccl_halted_info{{state!="exited"}}
            or nccl_halted_info and on ({JOB}, rank, node) nccl_rank:first_exit:info
          )"""

ACCUSED = {Kind.HALTED: "nccl_rank:awaited:info"}

WHO_IS_HALTED: list[Entry] = [
    Heading("Who is halted"),
    Record(
        "nccl_node:exit_timestamp_seconds:min",
        f"""
        min by ({JOB}, node) (
          {_EXITS}
          > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
        )
        """,
    ),
    Record("nccl_job:exit_timestamp_seconds:min", "min without (node) (nccl_node:exit_timestamp_seconds:min)"),
    Comment("""
        Later exits are consequences. The order is in doubt while a rank is unseen, or when two nodes had exits within
        2 s. Then only an exit that no peer's death causes counts: a clean one, or SIGKILL.
    """),
    Record(
        "nccl_rank:first_exit:info",
        f"""
        group by ({JOB}, rank, node) (
          {_EXITS}
          == on ({JOB}) group_left () nccl_job:exit_timestamp_seconds:min
        )
        unless on ({JOB}, rank) (
          nccl_rank_exit_timestamp_seconds
          and on ({JOB}) (
            nccl_job:unseen_ranks:sum > 0
            or nccl_node:unreachable_ranks:max
            or count without (node) (
              nccl_node:exit_timestamp_seconds:min - 2
              < ignoring (node) group_left () nccl_job:exit_timestamp_seconds:min
            ) > 1
          )
          unless on ({JOB}, rank) (nccl_rank_exit_code == 0 or nccl_rank_exit_code == -9)
        )
        """,
    ),
    Comment("The input that a rank awaits may be another's work. So it counts only if no other may be the reason."),
    Record(
        "nccl_rank:halted:info",
        f"""
        group by ({SUSPECT}) (
          {_HALTED}
        )
        unless on ({JOB}, node) nccl_node:superseded:info
        unless on ({JOB}, rank, node) (
          {offered(Excuse.INPUT)} and on ({JOB}) (
            nccl_job:unseen_ranks:sum > 0
            or ({_HALTED} or nccl_sign_info{{sign="computing"}})
            unless on ({JOB}, rank, node) {offered(Excuse.INPUT)}
            unless on ({JOB}, node) nccl_node:superseded:info
          )
        )
        """,
    ),
]

WHO_IS_AWAITED: list[Entry] = [
    Heading("Who they wait for"),
    Comment("""
        Behind an awaited collective, or awaited as a peer.
        One of a batch's several peers may have done its part, so it counts only when every other rank waits.
    """),
    Record(
        "nccl_rank:behind:info",
        f"""
        group by ({JOB}, rank) (
          ({current("nccl_halted_seqnum")})
          < on ({JOB}, group) group_left () max by ({JOB}, group) (
            {current("nccl_awaited_seqnum")}
          )
          or {current("nccl_awaited_peer")}
          or ({current("nccl_awaited_batch_peer")})
          and on ({JOB}) (
            nccl_job:world_size:max - ignoring (state) nccl_job:ranks:sum{{state="waiting"}} == 1
          )
        )
        """,
    ),
    Comment("""
        A passive rank has no numbers to compare. An exporter that restarts forgets an exit, so that is kept while the
        same stall lasts, and nothing else could explain it.
    """),
    Record(
        "nccl_rank:awaited:info",
        f"""
        nccl_rank:halted:info and on ({JOB}, rank) nccl_rank:behind:info
        or nccl_rank:halted:info{{basis="passive"}} and on ({JOB}) nccl_job:waiting_ranks:sum
        or on ({JOB}) nccl_rank:awaited:info{{state="exited"}}
        and on ({JOB}, rank, node) (
          nccl_rank:candidate:since_seconds > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          > on ({JOB}) group_left () nccl_job:last_progress_timestamp_seconds:max
        )
        and on ({JOB}) nccl_job:waiting_ranks:sum
        unless on ({JOB}) (
          nccl_rank:halted:info or nccl_job:exit_timestamp_seconds:min
          or nccl_node:unreachable_ranks:max unless on ({JOB}, node) nccl_rank:awaited:info
        )
        """,
    ),
]
