"""One rank differs from all the others, which are all in sight. It mirrors blame/alone.py and blame/left_behind.py."""

from nccl_exporter.blame import Kind, Sign
from rules.labels import JOB, SUSPECT, current
from rules.model import Comment, Entry, Heading, Record

ACCUSED = {
    Kind.LEFT_BEHIND: "nccl_rank:left_behind:info",
    Kind.GPU_NOT_STARTED: "nccl_rank:gpu_not_started:info",
    Kind.COMPUTING: f"(nccl_rank:computing:info and on ({JOB}, rank) nccl_rank:behind:info)",
    Kind.ALONE_HALTED: "nccl_rank:alone_halted:info",
    Kind.LATE_START: "nccl_rank:late:info",
}


def ranks_without(signs: str) -> str:
    """How many of a job's ranks bear none of these signs, or are out of sight."""
    return f'nccl_job:world_size:max - sum without (sign) (nccl_job:signs:sum{{sign=~"{signs}"}})'


def _as_suspect(sign: Sign, kind: Kind) -> str:
    state = kind.page_state
    return f'group by ({SUSPECT}) (label_replace(nccl_rank:sign:info{{sign="{sign}"}}, "state", "{state}", "", ""))'


WITH_UNSURE_WAITERS: list[Entry] = [
    Heading("One rank against all the others"),
    Record(
        "nccl_job:signs:sum",
        f"""
        sum by ({JOB}, sign) (
          max by ({JOB}, node, sign) (nccl_sign_ranks)
          unless on ({JOB}, node) nccl_node:superseded:info
        )
        """,
    ),
    Record(
        "nccl_rank:sign:info",
        f"""
        group by ({JOB}, rank, node, sign, basis, fault, frame) (
          {current("nccl_sign_info")}
        )
        """,
    ),
    Comment("""
        It alone is halted, and the others wait where no recorder sees. One that spins may be the culprit itself.
    """),
    Record(
        "nccl_rank:alone_halted:info",
        f"""
        nccl_rank:halted:info
        and on ({JOB}) {ranks_without("waiting|spinning")} == 1
        and on ({JOB}) (
          nccl_job:signs:sum{{sign="spinning"}} > 1
          or nccl_job:signs:sum{{sign="waiting_unseen"}}
          unless on ({JOB}) nccl_job:signs:sum{{sign="spinning"}}
        )
        """,
    ),
    Comment("It alone has reached neither the rendezvous nor the first collective."),
    Record(
        "nccl_rank:late:info",
        f"""
        {_as_suspect(Sign.LATE, Kind.LATE_START)}
        and on ({JOB}) {ranks_without("waiting|connecting")} == 1
        and on ({JOB}) nccl_job:signs:sum{{sign="connecting"}}
        """,
    ),
]

WITH_SURE_WAITERS: list[Entry] = [
    Heading("One GPU against all the others"),
    Comment("Its GPU works with nothing pending: an evaluation, or a hung kernel."),
    Record(
        "nccl_rank:computing:info",
        f"""
        {_as_suspect(Sign.COMPUTING, Kind.COMPUTING)}
        and on ({JOB}) {ranks_without("waiting")} == 1
        """,
    ),
    Comment("With timing on, its GPU alone has started nothing."),
    Record(
        "nccl_rank:gpu_not_started:info",
        f"""
        {_as_suspect(Sign.UNSTARTED, Kind.GPU_NOT_STARTED)}
        and on ({JOB}) {ranks_without("started")} == 1
        """,
    ),
    Comment("Its watchdog has stopped counting, and its peers have completed all that it enqueued."),
    Record(
        "nccl_rank:left_behind:info",
        f"""
        {_as_suspect(Sign.UNWATCHED, Kind.LEFT_BEHIND)}
        and on ({JOB}, rank, node) nccl_uncounted_seqnum
        and on ({JOB}) {ranks_without("waiting")} == 0
        unless on ({JOB}, rank, node) (
          nccl_uncounted_seqnum > on ({JOB}, group) group_left ()
          max by ({JOB}, group) (
            nccl_reached_seqnum and on ({JOB}, group) nccl_uncounted_seqnum
            unless on ({JOB}, node) nccl_node:superseded:info
          )
        )
        """,
    ),
]
