"""Which nodes hold a job's current attempt, and which of its ranks are out of sight."""

from rules.labels import JOB
from rules.model import Comment, Entry, Heading, Record

RULES: list[Entry] = [
    Heading("The job's current attempt"),
    Record("nccl_job:start_timestamp_seconds:max", f"max by ({JOB}) (nccl_job_start_timestamp_seconds)"),
    Record(
        "nccl_job:last_progress_timestamp_seconds:max", f"max by ({JOB}) (nccl_job_last_progress_timestamp_seconds)"
    ),
    Comment("""
        A node holds an earlier attempt if its ranks last ran, or had all ended, before the job started elsewhere.
    """),
    Record(
        "nccl_node:superseded:info",
        f"""
        group by ({JOB}, node) (
          (
            nccl_job_last_progress_timestamp_seconds
            < on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          )
          >= on ({JOB}, node) group_left ()
          max by ({JOB}, node) (nccl_job_start_timestamp_seconds)
          or (
            max by ({JOB}, node) (nccl_rank_exit_timestamp_seconds)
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
    Record("nccl_job:world_size:max", f"max by ({JOB}) (nccl_world_size)"),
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
    Record(
        "nccl_job:muted:info",
        f"""
        group by ({JOB}) (
          nccl_job_paging_enabled == 0 unless on ({JOB}, node) nccl_node:superseded:info
        )
        """,
    ),
]
