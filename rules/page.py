"""When a stall pages, and whose fault it looks like. `suspects.py` says who is named, and `page_text.py` how."""

from nccl_exporter.blame.excuses import FEED_SECONDS, Excuse
from nccl_exporter.blame.kinds import SLOW_STATES
from rules import page_text
from rules.clocks import corrected
from rules.excuses import EXCUSED, IN_DEBUGGER, offered
from rules.labels import JOB, any_of
from rules.model import Alert, Comment, Entry, Heading, Record
from rules.settings import CONFIRM_SECONDS, NO_SUSPECT_SECONDS, TIMEOUT_RATIO
from rules.shadow import SHADOW_MODE_IS_ON, with_shadow
from rules.templates import JOB_DASHBOARD, JOB_DASHBOARD_AS_PAGED, PAGING_SEVERITY


def _clock(name: str, condition: str) -> Record:
    """Since when the condition has held for a job."""
    since, holds = f"nccl_job:{name}:since_seconds", f"group by ({JOB}) ({condition})"
    return Record(since, f"{since} and {holds}\nor {holds} * time()")


_SURE = f'basis="probe", state!~"{any_of(SLOW_STATES)}"'

RULES: list[Entry] = [
    Heading("How sure the stall is"),
    _clock(
        "certain_stall",
        f"nccl_rank:candidate:info{{{_SURE}}} unless (nccl_rank:alone_halted:info unless nccl_rank:awaited:info)",
    ),
    _clock("lone_halt", 'nccl_rank:alone_halted:info{state!="busy"}'),
    Comment("Calls differ or form a cycle, and nobody can be named for it."),
    Record(
        "nccl_job:deadlock:info",
        f"""
        group by ({JOB}) (nccl_job:dispute:info)
        unless on ({JOB}) (nccl_rank:candidate:info or nccl_node:candidate:info)
        """,
    ),
    _clock("deadlock", "nccl_job:deadlock:info"),
    _clock("unexplained_wait", f"nccl_job:waiting_ranks:sum unless on ({JOB}) (nccl_rank:suspect:info or {EXCUSED})"),
    Heading("The page"),
    Comment("""
        Confidence sets the delay. In order: a sure suspect; broken hardware; a deadlock; a rank that alone is halted;
        no suspect, unless the others wait for a slow start; no suspect, once a wait for input has had its time;
        anything else, at a share of the timeout, once a suspect
        has had time to be confirmed.
    """),
    Record(
        "nccl_job:page_due:info",
        f"""
        group by ({JOB}) (
          (
            nccl_job:certain_stall:since_seconds <= time() - {CONFIRM_SECONDS}
            and on ({JOB}) nccl_rank:suspect:info{{{_SURE}}}
          )
          or nccl_node:suspect:info
          or nccl_job:deadlock:since_seconds <= time() - {CONFIRM_SECONDS}
          or (
            nccl_job:lone_halt:since_seconds <= time() - {CONFIRM_SECONDS}
            and on ({JOB}) nccl_rank:suspect:info
            and nccl_job:stall_start_timestamp_seconds:min <= time() - {NO_SUSPECT_SECONDS} - {CONFIRM_SECONDS}
          )
          or (
            nccl_job:unexplained_wait:since_seconds <= time() - {NO_SUSPECT_SECONDS}
            and on ({JOB}) nccl_job:waiting_ranks:sum{{basis="probe"}}
            unless on ({JOB}) (
              nccl_job:ranks:sum{{state="starting"}}
              unless on ({JOB}) (
                nccl_node:superseded:info and on ({JOB}, node) nccl_node:waiting_ranks:max
              )
            )
          )
          or (
            nccl_job:unexplained_wait:since_seconds <= time() - {CONFIRM_SECONDS}
            and on ({JOB}) {offered(Excuse.INPUT)} >= {FEED_SECONDS:g}
          )
          or (
            time() - nccl_job:stall_start_timestamp_seconds:min
            >= nccl_job:stall_timeout_seconds:min * {TIMEOUT_RATIO}
            and on ({JOB}) (
              nccl_rank:suspect:info
              or nccl_job:unexplained_wait:since_seconds <= time() - 2 * {CONFIRM_SECONDS}
            )
          )
        )
        unless on ({JOB}) (
          nccl_job:muted:info or nccl_job:ranks:sum{{state="terminating"}} or {IN_DEBUGGER}
        )
        """,
    ),
    Comment("Whose fault it looks like. The first line that applies to a job wins."),
    Record(
        "nccl_job:stall_fault:info",
        f"""
        group by ({JOB}, fault) (
          nccl_rank:suspect:info{{fault="infrastructure"}}
          or on ({JOB}) label_replace(nccl_node:suspect:info, "fault", "infrastructure", "", "")
          or on ({JOB}) nccl_rank:suspect:info{{fault=~"job|unknown"}}
          or on ({JOB}) label_replace(nccl_job:deadlock:info, "fault", "job", "", "")
          or on ({JOB}) label_replace(
            nccl_node:unreachable_ranks:max
            or nccl_node:breakdown:info
            or nccl_node:waiting_ranks:max and on (cluster, node) ALERTS{{
              alertname=~"NcclGpu(Lost|CriticalXid|UncorrectableEcc|NvlinkDown)", alertstate="firing"
            }},
            "fault", "infrastructure", "", ""
          )
          or on ({JOB}) label_replace(nccl_job:waiting_ranks:sum, "fault", "unknown", "", "")
        )
        and on ({JOB}) nccl_job:waiting_ranks:sum
        """,
    ),
    Comment("""
        A change of label would be a second page, so an open page keeps its own labels for as long as the stall lasts,
        somebody debugs it, or the whole job is out of sight.
        None opens for a stall whose timeout has paged already.
    """),
    *with_shadow(
        "nccl_job:page:info",
        Alert(
            "NcclJobStalled",
            f"""
        group by ({JOB}, fault) (ALERTS{{alertname="NcclJobStalled"}})
        and on ({JOB}) (
          nccl_rank:suspect:info or {IN_DEBUGGER}
          or nccl_job:unexplained_wait:since_seconds <= time() - {CONFIRM_SECONDS}
          or nccl_node:unreachable_ranks:max unless on ({JOB}) nccl_job:ranks:sum
        )
        or (
          nccl_job:stall_fault:info
          and on ({JOB}) nccl_job:page_due:info
          unless on ({JOB}) (
            ALERTS{{alertname="NcclJobStalled"}}
            or ALERTS{{alertname="NcclWatchdogTimeout", follows=""}}
            and on ({JOB})
            max by ({JOB}) {corrected("nccl_last_timeout_timestamp_seconds")}
            > nccl_job:stall_start_timestamp_seconds:min
          )
        )
        """,
            keep_firing_for="1m",
            severity=PAGING_SEVERITY,
            summary=page_text.STALL_SUMMARY,
            description=page_text.STALL_DESCRIPTION,
            annotations={"suspect_ranks": page_text.SUSPECT_RANKS, "suspect_nodes": page_text.SUSPECT_NODES},
            dashboard=JOB_DASHBOARD_AS_PAGED,
        ),
    ),
    Alert(
        "NcclRankStalled",
        f"""
        group by ({JOB}, rank, node) (nccl_rank:suspect:info)
        and on ({JOB}) (
          nccl_job:page_due:info or ALERTS{{alertname="NcclJobStalled"}}
        )
        and on ({JOB}) count by ({JOB}) (nccl_rank:suspect:info) <= 256
        unless on () {SHADOW_MODE_IS_ON}
        """,
        severity="info",
        summary="Rank {{ $labels.rank }} on {{ $labels.node }} holds up job <job>",
        description=page_text.RANK_DESCRIPTION,
        dashboard=JOB_DASHBOARD,
    ),
]
