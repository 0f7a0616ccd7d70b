"""Which nodes hold a job's current attempt, which of its ranks are out of sight, and whether it may alert."""

from rules.clocks import corrected
from rules.labels import JOB, current
from rules.model import Comment, Entry, Heading, Record

_LIVE = current("nccl_job_live_ranks > 0")
_START, _PROGRESS = corrected("nccl_job_start_timestamp_seconds"), corrected("nccl_job_last_progress_timestamp_seconds")
_TEARDOWN_SECONDS = 60  # by which a file can be younger than its last error line

RULES: list[Entry] = [
    Heading("The job's current attempt"),
    Record("nccl_job:start_timestamp_seconds:max", f"max by ({JOB}) {_START}"),
    Record("nccl_job:last_progress_timestamp_seconds:max", f"max by ({JOB}) {_PROGRESS}"),
    Comment("""
        A node holds an earlier attempt if its ranks last ran, or had all ended, before the job started elsewhere.
        A node of spares is set aside too: none of its processes has a group, and the job runs on without them.
    """),
    Record(
        "nccl_node:superseded:info",
        f"""
        group by ({JOB}, node) (
          (
            {_PROGRESS}
            < on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          )
          >= on ({JOB}, node) group_left ()
          max by ({JOB}, node) {_START}
          or {corrected("nccl_job_surely_moved_timestamp_seconds")}
          < on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          or nccl_job_unjoined_world_size > on ({JOB}) group_left () max by ({JOB}) (
            nccl_world_size and on ({JOB}, instance) {_PROGRESS}
            > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          )
          or (
            max by ({JOB}, node) {corrected("nccl_rank_exit_timestamp_seconds")}
            < on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
            and on ({JOB}, node) nccl_job_live_ranks == 0
          )
        )
        """,
    ),
    Comment("The inner max counts a node once when two scrape jobs cover it."),
    Record(
        "nccl_job:ranks:sum",
        f"""
        sum by ({JOB}, state) (
          max by ({JOB}, node, state) (nccl_job_ranks)
          unless on ({JOB}, node) nccl_node:superseded:info
        )
        """,
    ),
    Comment("A restart may change the size, so the nodes of the current attempt decide. Logs alone are a last resort."),
    Record(
        "nccl_job:world_size:max",
        f"""
        max by ({JOB}) (
          nccl_world_size and on ({JOB}, instance) ({current("nccl_job_start_timestamp_seconds")})
        )
        or max by ({JOB}) (nccl_world_size)
        """,
    ),
    Comment("Each job alert takes these as labels. A change would be a second alert, so they are kept while it lasts."),
    Record(
        "nccl_job:owner:info",
        f"""
        nccl_job:owner:info and on ({JOB}, owner, queue) last_over_time(nccl_job_info[2m])
        or on ({JOB}) topk by ({JOB}) (1, group by ({JOB}, owner, queue) (nccl_job_info))
        or on ({JOB}) nccl_job:owner:info and on ({JOB}) ALERTS{{training_job!=""}}
        """,
    ),
    Record("nccl_job:unseen_ranks:sum", "nccl_job:world_size:max - sum without (state) (nccl_job:ranks:sum)"),
    Comment("A finished job lingers with 0 live ranks, so a node that vanishes above 0 was lost, or its exporter was."),
    Record(
        "nccl_node:unreachable_ranks:max",
        f"""
        max by ({JOB}, node) (last_over_time(nccl_job_live_ranks[15m]) > 0)
        unless on (cluster, node) nccl_exporter_build_info
        unless on ({JOB}) nccl_job:unseen_ranks:sum <= 0
        """,
    ),
    Comment("""
        Two launches under one name: a rank number on two nodes, more ranks than the job has, or two world sizes.
        Each node's first rank stands for the others, which would cost more than any other rule.
    """),
    Record(
        "nccl_job:mixed_worlds:info",
        f"""
        group by ({JOB}) (
          count by ({JOB}, rank) (
            group by ({JOB}, rank, node) (
              nccl_rank_info{{local_rank=~"0|"}} and on ({JOB}, node) ({_LIVE})
            )
          ) > 1
          or sum by ({JOB}) (nccl_job:ranks:sum{{state!="exited"}}) > nccl_job:world_size:max
          or stddev by ({JOB}) (nccl_world_size and on ({JOB}, instance) ({_LIVE})) > 0
          or nccl_job_mixed_worlds_info
        )
        """,
    ),
    Comment("""
        The latest failure that each node has reported as it happened. An exporter that restarts reads it again, and
        no longer knows the job's name, or that it was muted.
    """),
    Record(
        "nccl_node:last_reported:timestamp_seconds",
        f"""
        max by (cluster, node) (
          nccl_job_paging_enabled * 0 + on ({JOB}, instance) group_left ()
          max by ({JOB}, instance) (nccl_last_failure_timestamp_seconds)
          unless on ({JOB}, node) nccl_replayed_failure_timestamp_seconds
          or nccl_node:last_reported:timestamp_seconds > time() - 86400
        )
        """,
    ),
    Comment(
        "A job that asked for no alerts; and one that all its nodes know only by quotation, or have reported before."
    ),
    Record(
        "nccl_job:muted:info",
        f"""
        group by ({JOB}) (
          nccl_job_paging_enabled == 0 unless on ({JOB}, node) nccl_node:superseded:info
          or nccl_job_paging_enabled unless on ({JOB}) (
            nccl_job_paging_enabled unless on ({JOB}, node) (
              nccl_quoted_timeouts_info
              or nccl_replayed_failure_timestamp_seconds
              <= on (cluster, node) group_left () nccl_node:last_reported:timestamp_seconds + {_TEARDOWN_SECONDS}
              unless on ({JOB}) ALERTS{{alertname=~"NcclWatchdogTimeout|NcclJobFailed"}}
            )
          )
        )
        """,
    ),
]
