"""Which ranks wait, since when, and how long the watchdog will let them."""

from rules.clocks import corrected
from rules.labels import JOB
from rules.model import Comment, Entry, Heading, Record
from rules.settings import ASSUMED_TIMEOUT_SECONDS

RULES: list[Entry] = [
    Heading("Who waits"),
    Comment("""
        An earlier attempt's waiters count until the new attempt makes progress: they may be what blocks it.
        Ranks that spin or connect may be healthy, and count only while one rank is seen to hold them up,
        or once every rank has spun for nearly half the timeout.
    """),
    Record(
        "nccl_node:waiting_ranks:max",
        f"""
        max by ({JOB}, node, op, basis) (nccl_waiting_ranks > 0)
        unless on ({JOB}, node) (
          nccl_node:superseded:info
          and on ({JOB})
          nccl_job:last_progress_timestamp_seconds:max > nccl_job:start_timestamp_seconds:max
        )
        or max by ({JOB}, node, op, basis) (label_replace(label_replace(
          nccl_sign_ranks{{sign=~"spinning|connecting"}}
          and on ({JOB}) (
            nccl_rank:alone_halted:info or nccl_rank:late:info
            or nccl_job:signs:sum{{sign="spinning_long"}} == on ({JOB}) (nccl_job:world_size:max > 1)
          ),
          "op", "$1", "sign", "(.*)"), "basis", "probe", "", ""))
        """,
    ),
    Record("nccl_job:waiting_ranks:sum", "sum without (node) (nccl_node:waiting_ranks:max)"),
    Record(
        "nccl_job:stall_start_timestamp_seconds:min",
        f"""
        min by ({JOB}) (
          {corrected("nccl_stall_start_timestamp_seconds")}
          and on ({JOB}, node) nccl_node:waiting_ranks:max
          or {corrected("nccl_unsure_wait_start_timestamp_seconds")}
          and on ({JOB}, node) nccl_node:waiting_ranks:max{{op=~"spinning|connecting"}}
        )
        """,
    ),
    Record(
        "nccl_job:stall_timeout_seconds:min",
        f"""
        min by ({JOB}) (nccl_stall_timeout_seconds or nccl_unsure_wait_timeout_seconds)
        and nccl_job:stall_start_timestamp_seconds:min
        or nccl_job:stall_start_timestamp_seconds:min * 0 + {ASSUMED_TIMEOUT_SECONDS}
        """,
    ),
]
