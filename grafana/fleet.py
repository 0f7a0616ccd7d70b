"""The Fleet dashboard: which jobs and GPUs need someone."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana import colors, page, panels
from grafana.goodput import BY_JOB, JOBS, hours
from grafana.node import gpu_problems
from grafana.page import CLUSTER, JOB_COLUMN, NAMESPACE_COLUMN, NODE_COLUMN, UUID_COLUMN, Line
from grafana.panels import Column
from grafana.verdict import JOB_LABELS, job_state, root_failure
from nccl_exporter.goodput.phases import Phase
from nccl_exporter.outputs.summary import RECORDER_TROUBLES, REMEDIES

STALLED = f'phase="{Phase.STALLED}"'
NO_JOBS = "No jobs: load the rule files, and run `nccl-exporter doctor` on a node"


def build() -> Dashboard:
    namespaces = (
        'label_values({__name__=~"nccl_job:world_size:max|nccl_stalled_gpu_seconds_total'
        f'|nccl_last_failure_timestamp_seconds", {CLUSTER}}}, training_namespace)'
    )
    return page.dashboard(
        "nccl-fleet",
        "Training jobs, worst first, and the GPUs that need attention.",
        [page.any_of("training_namespace", "Namespace", namespaces)],
        [
            _totals(),
            Line(11, [(24, _jobs())]),
            Line(9, [(10, _hours_stalled()), (14, _unhealthy_gpus())]),
            Line(7, [(24, _unwatched_jobs())]),
            Line(7, [(24, _unreadable_recorders())]),
        ],
    )


def _probed_share(labels: str) -> str:
    every = f"count by ({labels}) (nccl_rank_info{{{JOBS}}})"
    passive = f'count by ({labels}) (nccl_rank_info{{{JOBS}, basis!="probe"}})'
    return f"1 - ({passive} / {every} or {every} * 0)"


def _totals() -> Line:
    ranks = f"nccl_job:ranks:sum{{{JOBS}}}"
    numbers = [
        panels.number(
            "Stalled jobs",
            "Jobs that have a suspect, an unreachable node or an open page.",
            f"sum(({job_state(JOBS)}) >= bool {colors.JOB_STATES['unreachable'].code})",
            unit="none",
            empty="No jobs",
            bad_from=1,
        ),
        panels.number(
            "Ranks running",
            "Ranks that made progress within their job's stall threshold.",
            f'sum(nccl_job:ranks:sum{{{JOBS}, state="running"}}) or sum({ranks}) * 0',
            unit="locale",
            empty="No live ranks",
        ),
        panels.number(
            "GPU-hours stalled",
            "Time that ranks spent in stalls in this time range, one GPU to a rank.",
            hours("", STALLED),
            unit="none",
            empty="No stalls",
        ).decimals(1),
        panels.number(
            "Probe coverage",
            "The share of ranks that run the probe. The others page later, and more often name no rank.",
            _probed_share(""),
            unit="percentunit",
            empty="No live ranks",
        ),
        panels.number(
            "Unhealthy GPUs",
            "GPUs with any problem in the table below.",
            f"count(group by (cluster, instance, gpu) ({gpu_problems(CLUSTER)}))"
            f" or group(nccl_gpu_lost{{{CLUSTER}}}) * 0",
            unit="none",
            empty="Needs NVML",
            bad_from=1,
        ),
        panels.number(
            "Blind nodes",
            "Nodes whose exporter cannot be scraped or has a collector down. See the Exporter dashboard.",
            f"count(nccl_exporter:node:info{{{CLUSTER}}} and on (cluster, instance)"
            f" (up{{{CLUSTER}}} == 0 or nccl_exporter:collector_down:info{{{CLUSTER}}}))"
            f" or group(nccl_exporter:node:info{{{CLUSTER}}}) * 0",
            unit="none",
            empty="No exporters",
            bad_from=1,
        ),
    ]
    return Line(4, [(4, number) for number in numbers])


def _jobs() -> panels.Panel:
    size = f"nccl_job:world_size:max{{{JOBS}}} or sum by ({JOB_LABELS}) (nccl_job:ranks:sum{{{JOBS}}})"
    earlier = f"topk by ({JOB_LABELS}) (1, nccl_last_failure_timestamp_seconds{{{JOBS}}})"
    failure = f"max by ({JOB_LABELS}, cause) ({root_failure(JOBS)} or on ({JOB_LABELS}) {earlier})"
    progress = f"nccl_job:last_progress_timestamp_seconds:max{{{JOBS}}}"
    return panels.table(
        "Jobs, worst first",
        "Click a job to see which rank holds it up. GPUs counts one to a rank. The last progress is as of the last "
        "scrape, and the last failure may be from before a restart.",
        [
            Column("State", job_state(JOBS), "none", 130, states=colors.JOB_STATES),
            JOB_COLUMN,
            NAMESPACE_COLUMN,
            Column("GPUs", f"max by ({JOB_LABELS}) ({size})", "none", 90),
            Column("Since progress", f"round(time() - max by ({JOB_LABELS}) ({progress}))", "s", 140),
            Column("Last failure", "cause", width=190),
            Column("Since failure", f"round(time() - {failure})", "s", 130),
            Column("Probed", _probed_share(JOB_LABELS), "percentunit", 90),
            Column("Cluster", "cluster", width=140),
        ],
        sort_by="State",
        empty=NO_JOBS,
    )


def _unwatched_jobs() -> panels.Panel:
    advised = " or ".join(
        f'label_replace(nccl_job:unwatched:info{{{JOBS}, reason="{reason}"}}, "advice", "{remedy}", "", "")'
        for reason, remedy in REMEDIES.items()
    )
    return panels.table(
        "Jobs that could not be paged for",
        "Running jobs whose hang none of their nodes would see.",
        [
            JOB_COLUMN,
            NAMESPACE_COLUMN,
            Column("Why, and what to do", "advice"),
            Column("Cluster", "cluster", width=140),
        ],
        rows=f"topk(100, group by ({JOB_LABELS}, advice) ({advised}))",
        empty="None",
    )


def _unreadable_recorders() -> panels.Panel:
    worded = " or ".join(
        f'label_replace(nccl_recorder_unreadable_info{{{JOBS}, reason="{reason}"}}, "why", "{words}", "", "")'
        for reason, words in RECORDER_TROUBLES.items()
    )
    return panels.table(
        "Jobs whose recorder cannot be read",
        "They have the probe, but it gives no sequence numbers. A hang may page late, or name nobody.",
        [
            JOB_COLUMN,
            NAMESPACE_COLUMN,
            Column("PyTorch", "torch", width=160),
            Column("Why", "why"),
            Column("Cluster", "cluster", width=140),
        ],
        rows=f"topk(100, group by ({JOB_LABELS}, torch, why) ({worded}))",
        empty="None",
    )


def _hours_stalled() -> panels.Panel:
    stalled = f"topk(100, round({hours(BY_JOB, STALLED)} > 0, 0.01))"
    return panels.table(
        "GPU-hours stalled, by job",
        "In this time range. The Goodput dashboard has the other ways in which time was lost.",
        [JOB_COLUMN, NAMESPACE_COLUMN, Column("GPU-hours", stalled, "locale", 120)],
        sort_by="GPU-hours",
        empty="No stalls in this time range",
    )


def _unhealthy_gpus() -> panels.Panel:
    nodes = f"nccl_exporter:node:info{{{CLUSTER}}}"
    located = f"({gpu_problems(CLUSTER)}) * on (cluster, instance) group_left (node) {nodes}"
    return panels.table(
        "GPU problems",
        "Up to 100 problems, in every namespace. An Xid is listed while it is in the time range.",
        [NODE_COLUMN, Column("GPU", "gpu", width=70), Column("Problem", "problem"), UUID_COLUMN],
        rows=f"topk(100, group by (node, gpu, uuid, problem) ({located}))",
        empty="None, of the GPUs that NVML shows",
    )
