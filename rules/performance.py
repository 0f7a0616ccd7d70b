"""Warnings about jobs that run slowly: a straggler, or steps or collectives that take longer than they did."""

from inspect import cleandoc

from rules.exporters import WITH_NODE
from rules.labels import JOB
from rules.model import Alert, Comment, Entry, Record
from rules.page_text import INSPECT
from rules.settings import LATENCY_FACTOR, SLOWDOWN_RATIO, STRAGGLER_GAP_RATIO
from rules.templates import JOB_DASHBOARD

_SECONDS = "nccl_rank_communication_seconds_total"
_WITH_STAGE = f"* on ({JOB}, instance, rank) group_left (stage) nccl_rank_stage_info"

# A node whose ranks are all slower cannot tell whether the other nodes' are too, so it only says where they are.
_WHY_SLOW = """
    {{- with printf "topk(1, count by (reason) (nccl_job_slow_info{%s}))" $job | query -}}
      {{ (first .).Labels.reason }}.
    {{ else }}{{ range printf "topk(1, count by (doing) (nccl_rank_late_info{%s,doing!=\\"\\"}))" $job | query -}}
      On {{ .Value }} of its ranks, the time is lost while the rank {{ .Labels.doing }}.
    {{ else -}}
      No single node can tell why.
    {{ end }}{{ end -}}
    """
_WHY_LATE = """
    {{- range printf "topk(1, nccl_rank_late_info{%s,rank=%q})" $job $labels.rank | query -}}
      It is late because it {{ .Labels.doing }}.
    {{ end -}}
    The other ranks lose about {{ humanizePercentage $value }} of their time waiting for it.
    """

RULES: list[Entry] = [
    Comment("""
        Each node compares the job with its past. All must agree, as only the node that saves a checkpoint or
        evaluates knows that this is what the others wait for.
    """),
    Alert(
        "NcclJobSlow",
        f"""
        min by ({JOB}) (nccl_job_slowdown_ratio) >= {SLOWDOWN_RATIO}
        and on ({JOB}) nccl_job:ranks:sum{{state="running"}} > 0
        unless on ({JOB}) nccl_job:muted:info
        """,
        for_="2m",
        keep_firing_for="5m",
        severity="warning",
        summary='Steps of job <job> take {{ printf "%.2f" $value }} times as long as they did',
        description="\n".join(map(cleandoc, [_WHY_SLOW, INSPECT])),
        dashboard=JOB_DASHBOARD,
    ),
    Comment("""
        The slope between a rank's own samples: rate() divides by the whole window, so a young series reads low.
        It takes 30 s of samples, as the probe looks only a few times a second, and none from before a restart.
        The counter of a rank that has exited stands still, which is not lateness.
    """),
    Record(
        "nccl_rank:communication_ratio:deriv2m",
        f"""
        (
          deriv({_SECONDS}[2m]) unless resets({_SECONDS}[2m]) > 0
          or deriv({_SECONDS}[1m]) unless resets({_SECONDS}[1m]) > 0
        )
        and present_over_time({_SECONDS}[30s] offset 30s)
        unless on ({JOB}, instance, rank) present_over_time(nccl_rank_exit_timestamp_seconds[1m])
        """,
    ),
    Record(
        "nccl_job:communication_ratio:median",
        f"quantile by ({JOB}) (0.5, nccl_rank:communication_ratio:deriv2m)",
    ),
    Comment("The rank that arrives last waits least. Several are kept, as a slow node makes all its ranks late."),
    Record(
        "nccl_rank:communication_ratio:bottom8",
        f"""
        min by ({JOB}, rank, instance) (
          bottomk by ({JOB}) (8, nccl_rank:communication_ratio:deriv2m)
        )
        """,
    ),
    Comment("""
        It communicates for under half as long as the median rank, or does other things for over twice as long. The
        second finds a late host on NCCL without timing, where queueing keeps every rank's share near 1. Only while
        every rank runs: a checkpoint or a stall looks like an extreme straggler. So does a rank that feeds the others.
        In a pipeline, it must also stand out within its stage.
    """),
    Alert(
        "NcclRankStraggling",
        f"""
        max by ({JOB}, rank, node) (
          (
            nccl_job:communication_ratio:median
            - on ({JOB}) group_right () nccl_rank:communication_ratio:bottom8
            >= {STRAGGLER_GAP_RATIO}
            and (
              2 * nccl_rank:communication_ratio:bottom8
              < on ({JOB}) group_left () nccl_job:communication_ratio:median
              or 1 - nccl_rank:communication_ratio:bottom8
              > on ({JOB}) group_left () 2 * (1 - nccl_job:communication_ratio:median)
            )
          )
          {WITH_NODE}
        )
        unless on ({JOB}, rank) deriv(nccl_rank_feeding_seconds_total[2m]) >= {STRAGGLER_GAP_RATIO} / 2
        unless on ({JOB}, rank) nccl_rank_late_info == 0
        unless on ({JOB}, rank) (
          quantile by ({JOB}, stage) (
            0.5, nccl_rank:communication_ratio:deriv2m
            {_WITH_STAGE}
          )
          - on ({JOB}, stage) group_right () (
            nccl_rank:communication_ratio:bottom8
            {_WITH_STAGE}
          )
          < {STRAGGLER_GAP_RATIO} / 2
        )
        unless on ({JOB}) (
          nccl_job:ranks:sum{{state!~"running|exited"}} or nccl_job_interrupted_info or nccl_job:muted:info
        )
        """,
        for_="5m",
        severity="warning",
        summary="Rank {{ $labels.rank }} on {{ $labels.node }} slows job <job>",
        description=_WHY_LATE,
        dashboard=JOB_DASHBOARD,
    ),
    Record(
        "nccl_job:collective_duration_seconds:mean5m",
        f"""
        sum by ({JOB}, op, size_class, method) (rate(nccl_collective_duration_seconds_sum[5m]))
        / (sum by ({JOB}, op, size_class, method) (rate(nccl_collective_duration_seconds_count[5m])) > 0)
        """,
    ),
    Comment("The baseline needs half an hour of history, and leaves out the minutes being judged."),
    Alert(
        "NcclCollectiveLatencyHigh",
        f"""
        max by ({JOB}, op, size_class) (
          nccl_job:collective_duration_seconds:mean5m
          / (quantile_over_time(0.5, nccl_job:collective_duration_seconds:mean5m[6h] offset 15m) > 0)
          and count_over_time(nccl_job:collective_duration_seconds:mean5m[6h] offset 15m) >= 30
        )
        >= {LATENCY_FACTOR}
        unless on ({JOB}) nccl_job:muted:info
        """,
        for_="10m",
        severity="warning",
        summary="{{ $labels.op }} is slow in job <job>",
        description='At size {{ $labels.size_class }} it takes {{ printf "%.1f" $value }} times the job\'s usual time.',
        dashboard=JOB_DASHBOARD,
    ),
]
