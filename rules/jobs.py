"""Warnings about jobs that failed, do nothing, or are set up badly."""

from nccl_exporter.blame.causes import OUTLAST_SECONDS
from nccl_exporter.goodput.phases import HAPPENINGS, Happening
from nccl_exporter.outputs.summary import RECORDER_TROUBLES
from rules.clocks import corrected
from rules.excuses import IN_DEBUGGER
from rules.labels import JOB
from rules.model import Alert, Comment, Entry, Record
from rules.page_text import FAILURE_REPORT
from rules.settings import IDLE_SECONDS, LOG_EVENT_SECONDS, RESTARTS_PER_HOUR, STARTUP_SECONDS
from rules.templates import JOB_DASHBOARD

_FAILED_AT = f"max by ({JOB}, cause) " + corrected('nccl_last_failure_timestamp_seconds{cause!="terminated"}')
_RESTART_SECONDS = 10  # by which a launcher's last words about one attempt can follow the start of the next
_EARLIER_START = f"max_over_time(nccl_job:start_timestamp_seconds:max[1h:1m] offset 1m) + {_RESTART_SECONDS}"

RULES: list[Entry] = [
    Comment("""
        On the timestamp, because a restarted exporter counts old log lines again. A timeout has an alert of its own.
        A job has not failed while the attempt that logged the error runs on, or once it has outlasted it.
    """),
    Alert(
        "NcclJobFailed",
        f"""
        {_FAILED_AT}
        > time() - {LOG_EVENT_SECONDS}
        unless (
          {_FAILED_AT}
          > on ({JOB}) group_left () nccl_job:start_timestamp_seconds:max + {_RESTART_SECONDS}
          and (
            {_FAILED_AT}
            < on ({JOB}) group_left () nccl_job:last_progress_timestamp_seconds:max - {OUTLAST_SECONDS}
            or {_FAILED_AT} and on ({JOB}) nccl_job:ranks:sum{{state="running"}}
          )
          unless on ({JOB}) nccl_rank_exit_code != 0
        )
        unless (
          max by ({JOB}, cause) (nccl_last_failure_timestamp_seconds{{cause="collective_timeout"}})
          and on ({JOB}) nccl_last_timeout_timestamp_seconds
        )
        unless on ({JOB}) nccl_job:muted:info
        """,
        severity="warning",
        summary="Job <job> failed: {{ $labels.cause }}",
        description=(
            "Its logs showed the failure at {{ humanizeTimestamp $value }}. `nccl-exporter analyze` gives the evidence."
            f"\n{FAILURE_REPORT}"
        ),
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclJobNeverStarted",
        f"""
        time() - nccl_job:start_timestamp_seconds:max > {STARTUP_SECONDS}
        and on ({JOB}) nccl_job:ranks:sum{{state="starting"}}
        unless on ({JOB}) (nccl_job:ranks:sum{{state="running"}} or nccl_job:muted:info)
        """,
        severity="warning",
        summary="Job <job> has not started training",
        description="Its ranks started {{ humanizeDuration $value }} ago, and some have made no progress yet.",
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclJobIdle",
        f"""
        time() - nccl_job:last_progress_timestamp_seconds:max > {IDLE_SECONDS}
        and on ({JOB}) nccl_job:ranks:sum{{state=~"busy|stuck|unresponsive"}}
        unless on ({JOB}) (
          nccl_job:ranks:sum{{state=~"starting|running|waiting|terminating"}} or nccl_job:muted:info
          or {IN_DEBUGGER}
        )
        """,
        for_="1m",
        severity="warning",
        summary="Job <job> is idle",
        description="It has made no progress for {{ humanizeDuration $value }}, and no rank waits for another.",
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclJobNameShared",
        "nccl_job:mixed_worlds:info unless nccl_job:muted:info",
        for_="2m",
        severity="warning",
        summary="Several jobs share the name <job>",
        description="A rank number is in use twice, or the world sizes differ. In a stall no rank can be named.",
        dashboard=JOB_DASHBOARD,
    ),
    Comment("Often only one node's log has the steps. That node is enough for a page."),
    Record(
        "nccl_job:unwatched:info",
        f"""
        group by ({JOB}, reason) (nccl_job_unwatched_info)
        unless on ({JOB}) (nccl_job_live_ranks > 0 unless on ({JOB}, node) nccl_job_unwatched_info)
        """,
    ),
    Alert(
        "NcclJobUnwatched",
        f"nccl_job:unwatched:info unless on ({JOB}) nccl_job:muted:info",
        for_="15m",
        severity="warning",
        summary="A hang of job <job> would not be seen",
        description=(
            "The reason is {{ $labels.reason }}. Launch it with `nccl-exporter run --`."
            " `nccl-exporter status` on one of its nodes tells what else would help."
        ),
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclRecorderUnreadable",
        f"group by ({JOB}, torch, reason) (nccl_recorder_unreadable_info) unless on ({JOB}) nccl_job:muted:info",
        for_="2m",
        severity="warning",
        summary="Job <job> has no sequence numbers on PyTorch {{ $labels.torch }}",
        description=(
            "The probe cannot read the recorder of PyTorch {{ $labels.torch }} ({{ $labels.reason }}), because\n"
            + "".join(
                f'{{{{- if eq $labels.reason "{reason}" }}}} {words}{{{{ end }}}}\n'
                for reason, words in RECORDER_TROUBLES.items()
            )
            + '{{- "" }}. A hang may page late, or name nobody. `nccl-exporter status` on its nodes has the details.'
        ),
        dashboard=JOB_DASHBOARD,
    ),
    Comment("""
        The largest of three counts: a node's own, subtracted by hand because increase() extrapolates two into three;
        and, for a job that moves, the attempts that trained and failed, or the starts that followed a logged failure.
    """),
    Alert(
        "NcclJobRestartLoop",
        f"""
        max by ({JOB}) (
          nccl_job_restarts_total - min_over_time(nccl_job_restarts_total[1h])
          or sum_over_time({HAPPENINGS}{{event="{Happening.FAILURE}"}}[1h])
          and on ({JOB}) nccl_job:ranks:sum{{state=~"starting|running"}}
          or count_over_time((
            nccl_job:start_timestamp_seconds:max > {_EARLIER_START}
            and max by ({JOB}) (max_over_time(nccl_job:latest_failure:timestamp_seconds[1h:1m]))
            > {_EARLIER_START}
          )[1h:1m])
        )
        >= {RESTARTS_PER_HOUR}
        unless nccl_job:muted:info
        """,
        keep_firing_for="10m",
        severity="warning",
        summary="Job <job> keeps restarting",
        description="It restarted {{ $value }} times in the last hour.",
        dashboard=JOB_DASHBOARD,
    ),
    Alert(
        "NcclLossNotFinite",
        f"""
        max by ({JOB}) (nccl_training_last_nonfinite_loss_timestamp_seconds)
        > time() - {LOG_EVENT_SECONDS}
        unless nccl_job:muted:info
        """,
        severity="warning",
        summary="Job <job> logged a NaN or infinite loss",
        description="The last one was at {{ humanizeTimestamp $value }}.",
        dashboard=JOB_DASHBOARD,
    ),
    Comment("A job that fits on one node sends nothing over the network, whichever NCCL chose."),
    Alert(
        "NcclSocketFallback",
        f"""
        group by ({JOB}) (
          nccl_transport_info{{transport="socket"}}
          and on (cluster, instance) nccl_node_infiniband_active_ports > 0
          and on ({JOB}, node) (
            (nccl_job_live_ranks > 0) < on ({JOB}) group_left () nccl_job:world_size:max
          )
        )
        unless nccl_job:muted:info
        """,
        for_="5m",
        severity="warning",
        summary="Job <job> uses sockets, not InfiniBand",
        description="""
        Its nodes have active RDMA ports, but NCCL chose TCP on:
        {{- range $i, $_ := printf `group by (node) (nccl_transport_info{%s,transport="socket"})` $job
          | query | sortByLabel "node" }}
          {{- if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.node }}{{ end }}
        {{- end }}.
        """,
        dashboard=JOB_DASHBOARD,
    ),
]
