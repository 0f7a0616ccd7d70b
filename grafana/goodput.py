"""The Goodput dashboard: what share of the GPU time became training, and where the rest went."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana import colors, page, panels
from grafana.page import CLUSTER, NAMESPACE_COLUMN, Line
from grafana.panels import Column
from nccl_exporter.goodput.phases import GPU_SECONDS, HAPPENINGS, HEARTBEAT, Happening, Phase
from nccl_exporter.outputs.goodput import PHASE_WORDS

JOBS = f'{CLUSTER}, training_namespace=~"$training_namespace"'
ONE_JOB = f'{JOBS}, training_job="$training_job"'
BY_JOB = "training_namespace, training_job"
NO_ACCOUNT = "Nothing in this time range. It needs goodput.rules.yml"
_TRAINING, _LOST = f'phase="{Phase.TRAINING}"', f'phase!="{Phase.TRAINING}"'
_COLORS = {phase: state.color for phase, state in colors.PHASES.items()}
# A whole number of the rules' turns, as are all the longer intervals that Grafana picks.
_SHORTEST_INTERVAL = "1m"


def hours(labels: str, *matchers: str) -> str:
    return f"sum by ({labels}) (sum_over_time({GPU_SECONDS}{{{', '.join((JOBS, *matchers))}}}[$__range])) / 3600"


def _goodput(labels: str) -> str:
    return f"clamp_min(({hours(labels, _TRAINING)}) / ({hours(labels)}) or 0 * {hours(labels)}, 0)"


def build() -> Dashboard:
    job_link = page.link_from_row("nccl-goodput", "training_namespace", "training_job")
    team_link = page.link_from_row("nccl-goodput", "training_namespace")
    teams = _losers("Teams", "training_namespace", [NAMESPACE_COLUMN._replace(link=team_link)])
    jobs = _losers("Jobs", BY_JOB, [Column("Job", "training_job", link=job_link), NAMESPACE_COLUMN])
    return page.dashboard(
        "nccl-goodput",
        "What share of the GPU time became training, and where the rest went.",
        [
            page.any_of(
                "training_namespace", "Namespace", f"label_values({GPU_SECONDS}{{{CLUSTER}}}, training_namespace)"
            ),
            page.one_of("training_job", "Job", f"label_values({GPU_SECONDS}{{{JOBS}}}, training_job)"),
        ],
        [
            _totals(),
            Line(10, [(14, _by_phase("GPUs by phase", JOBS)), (10, _phases())]),
            Line(9, [(10, teams), (14, jobs)]),
            "One job, across its attempts",
            Line(5, [(24, _timeline())]),
            Line(8, [(12, _by_phase("The job's GPUs by phase", ONE_JOB)), (12, _steps())]),
        ],
        since="24h",
        refresh="5m",
    )


def _totals() -> Line:
    blind = f'count_over_time({HAPPENINGS}{{{JOBS}, event="{Happening.FAILURE_WITHOUT_STEPS}"}}[$__range])'
    first = f"min(min_over_time({HEARTBEAT}{{{CLUSTER}}}[$__range]))"
    figures = (
        ("Goodput", "The share of the GPU-hours that became steps which were kept.", _goodput(""), "percentunit"),
        ("GPU-hours", "Held by jobs in this time range, one GPU to a rank.", f"round({hours('')}, 0.1)", "locale"),
        ("GPU-hours lost", "In any phase but training.", f"round({hours('', _LOST)}, 0.1)", "locale"),
        (
            "Jobs with redone not known",
            "They failed with no step in their log, or then counted from 0 in spite of a checkpoint. "
            "Any steps that they did twice count as training.",
            f"count({blind}) or {first} * 0",
            "none",
        ),
        ("Counted for", "How far back into this time range Prometheus holds the account.", f"time() - {first}", "s"),
    )
    numbers = [panels.number(title, about, query, unit=unit, empty=NO_ACCOUNT) for title, about, query, unit in figures]
    return Line(4, list(zip((5, 5, 5, 5, 4), numbers, strict=True)))


def _in_interval(jobs: str) -> str:
    return f"sum by (phase) (sum_over_time({GPU_SECONDS}{{{jobs}}}[$__interval]))"


def _by_phase(title: str, jobs: str) -> panels.Panel:
    every = " or ".join(f'label_replace(vector(0), "phase", "{phase}", "", "")' for phase in Phase)
    zeros = f"({every}) and on () {HEARTBEAT}{{{CLUSTER}}}"
    return panels.graph(
        title,
        "GPU-hours in each hour. Time is drawn when its phase becomes known, so a stall may begin with a peak.",
        {"{{phase}}": f"({_in_interval(jobs)} > 0) * 1000 / $__interval_ms or {zeros}"},
        unit="none",
        empty=NO_ACCOUNT,
        stacked=True,
        line_colors=_COLORS,
    ).interval(_SHORTEST_INTERVAL)


def _phases() -> panels.Panel:
    words = " or ".join(
        f'label_replace(label_replace(vector(1), "phase", "{phase}", "", ""), "meaning", "{meaning}", "", "")'
        for phase, (meaning, _) in PHASE_WORDS.items()
    )
    return panels.table(
        "GPU-hours by phase",
        "In this time range. `nccl-exporter goodput` gives the same figures.",
        [
            Column("Phase", "phase", width=130, states=colors.PHASES),
            Column(
                "GPU-hours",
                f"round({hours('phase')} > 0, 0.01) * on (phase) group_left (meaning) ({words})",
                "locale",
                110,
            ),
            Column("The job was", "meaning"),
        ],
        sort_by="GPU-hours",
        empty=NO_ACCOUNT,
    )


def _losers(who: str, labels: str, names: list[Column]) -> panels.Panel:
    worst = f"topk(50, {hours(labels, _LOST)} > 0)"
    largest = f"topk by ({labels}) (1, {hours(f'{labels}, phase', _LOST)})"
    return panels.table(
        f"{who} that lose most",
        "Up to 50, in this time range. Click one to choose it.",
        [
            *names,
            Column("GPU-hours lost", f"round({worst}, 0.01)", "locale", 140),
            Column("Goodput", f"round({_goodput(labels)}, 0.001) and {worst}", "percentunit", 90),
            Column("Most of all", "phase", width=130, states=colors.PHASES),
            Column("Of which", f"round({largest}, 0.01) and on ({labels}) {worst}", "locale", 90),
        ],
        sort_by="GPU-hours lost",
        empty="Nothing was lost in this time range",
    )


def _timeline() -> panels.Panel:
    codes = " or ".join(
        f'label_replace(vector({state.code}), "phase", "{phase}", "", "")' for phase, state in colors.PHASES.items()
    )
    return panels.timeline(
        "Phases",
        "The phase that took most of each interval. In a gap the job held no GPUs, or awaited a restart.",
        "phase",
        f"max(({codes}) and topk(1, {_in_interval(ONE_JOB)} > 0))",
        states=colors.PHASES,
        empty="Choose a job",
    ).interval(_SHORTEST_INTERVAL)


def _steps() -> panels.Panel:
    return panels.graph(
        "Steps",
        "After a restart, the steps below the highest so far are redone.",
        {
            "reached": f"max(nccl_job:reached_step:max{{{ONE_JOB}}} > 0)",
            "highest so far": f"max(nccl_job:highest_step:max{{{ONE_JOB}}} > 0)",
        },
        unit="locale",
        empty="Needs the step in the job's log",
        axis="fitted",
        line_colors={"reached": colors.GOOD, "highest so far": colors.UNKNOWN},
    )
