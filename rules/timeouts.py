"""The page for a timeout that was logged, and the warning for a node that has vanished."""

from rules import page_text
from rules.clocks import corrected
from rules.excuses import IN_DEBUGGER
from rules.labels import JOB
from rules.model import Alert, Comment, Entry, Heading, Record
from rules.settings import LOG_EVENT_SECONDS
from rules.shadow import with_shadow
from rules.templates import JOB_DASHBOARD, JOB_DASHBOARD_AS_PAGED, PAGING_SEVERITY

RULES: list[Entry] = [
    Heading("The timeout"),
    Comment("The last moment that the page was open, or that the job was in a debugger, kept for a day."),
    Record(
        "nccl_job:last_page:timestamp_seconds",
        f"""
        label_replace(group by ({JOB}) (ALERTS{{alertname="NcclJobStalled"}}) * time(), "follows", "stall", "", "")
        or on ({JOB}) label_replace(group by ({JOB}) ({IN_DEBUGGER}) * time(), "follows", "debugger", "", "")
        or on ({JOB}) nccl_job:last_page:timestamp_seconds > time() - 86400
        """,
    ),
    Record(
        "nccl_job:recent_timeout:timestamp_seconds",
        f"""
        max by ({JOB}) {corrected("nccl_last_timeout_timestamp_seconds")}
        > time() - {LOG_EVENT_SECONDS}
        unless nccl_job:muted:info
        """,
    ),
    Comment(
        "It always fires, but does not page after a stall that paged, a debugger, or after the job was told to stop."
    ),
    *with_shadow(
        "nccl_job:timeout_page:timestamp_seconds",
        Alert(
            "NcclWatchdogTimeout",
            f"""
        nccl_job:recent_timeout:timestamp_seconds
        <= on ({JOB}) group_left (follows) topk by ({JOB}) (1, nccl_job:last_page:timestamp_seconds) + 60
        or on ({JOB}) label_replace(
          nccl_job:recent_timeout:timestamp_seconds
          and on ({JOB}) (
            nccl_job:ranks:sum{{state="terminating"}}
            or {corrected('nccl_last_failure_timestamp_seconds{cause="terminated"}')}
            > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max
          ),
          "follows", "termination", "", ""
        )
        or on ({JOB}) nccl_job:recent_timeout:timestamp_seconds
        """,
            severity="{{ if $labels.follows }}info{{ else }}" + PAGING_SEVERITY + "{{ end }}",
            summary="A collective timed out in job <job>",
            description=page_text.TIMEOUT_DESCRIPTION,
            dashboard=JOB_DASHBOARD_AS_PAGED,
        ),
    ),
    Alert(
        "NcclRanksUnreachable",
        f"""
        nccl_node:unreachable_ranks:max
        unless on ({JOB}, node) last_over_time(nccl_job_paging_enabled[15m]) == 0
        """,
        for_="1m",
        severity="warning",
        summary="Node {{ $labels.node }} of job <job> is unreachable",
        description="Ranks that were alive on it: {{ $value }}. The node is down, or only its exporter is.",
        dashboard=JOB_DASHBOARD,
    ),
]
