"""The Job dashboard: which rank, and why."""

from grafana_foundation_sdk.builders.dashboard import QueryVariable
from grafana_foundation_sdk.models.dashboard import Dashboard, VariableOption

from grafana import colors, page, panels
from grafana.page import CLUSTER, NODE_COLUMN, UUID_COLUMN, Line, any_of, one_of
from grafana.panels import Column
from grafana.verdict import job_sentences, say

NAMESPACE = f'{CLUSTER}, training_namespace="$training_namespace"'
JOB = f'{NAMESPACE}, training_job="$training_job"'
RANKS = f'{JOB}, rank=~"$rank"'
GROUPS = f'{JOB}, group=~"$group"'
OPERATIONS = f'{JOB}, op=~"$op", size_class=~"$size_class"'
LATENCY = "nccl_job:collective_duration_seconds_bucket:rate2m"
SUSPECTS = f"nccl_rank:suspect:info{{{JOB}}}"
STALL_START = f"nccl_job:stall_start_timestamp_seconds:min{{{JOB}}}"
MEDIAN_WAIT = f"max(nccl_job:communication_ratio:median{{{JOB}}})"
RANKS_SHOWN = 16

NEEDS_RANKS = "No live ranks: the exporter needs the host's PID namespace, or the probe"
NEEDS_PROBE = "Needs the probe: launch with `nccl-exporter run --`"
NEEDS_TIMING = "Needs `nccl-exporter run --timing --`, or NCCL Inspector"
NEEDS_LOGS = "None in the logs: point --logs at the job's output"
RANK_COLUMN = Column("Rank", "rank", width=80)
STATE_COLUMN = Column("State", "state", width=120, states=colors.RANK_STATES)


def build() -> Dashboard:
    return page.dashboard(
        "nccl-job",
        "Which rank holds a training job up, and why.",
        _variables(),
        [*_verdict(), *_ranks(), *_pace(), *_collectives(), *_training()],
        [
            page.annotation(
                "Timeout",
                f"max(nccl_job:recent_timeout:timestamp_seconds{{{JOB}}}) * 1000",
                colors.BROKEN,
                value_is_time=True,
            ),
            page.annotation(
                "Start or restart",
                f"max(nccl_job:start_timestamp_seconds:max{{{JOB}}}) * 1000",
                colors.STARTING,
                value_is_time=True,
            ),
            page.annotation(
                "Paged",
                f'group(ALERTS{{{JOB}, alertname="NcclJobStalled"}})',
                colors.BAD,
                value_is_time=False,
            ),
        ],
    )


def _variables() -> list[QueryVariable]:
    # A job that is known from its logs alone may have any one of these.
    of_any_job = (
        '__name__=~"nccl_job:(start_timestamp_seconds|world_size):max'
        '|nccl_training_step|nccl_last_failure_timestamp_seconds"'
    )
    namespace = one_of(
        "training_namespace", "Namespace", f"label_values({{{of_any_job}, {CLUSTER}}}, training_namespace)"
    )
    ranks = any_of("rank", "Ranks", f"query_result({_ranks_worth_showing()})", all_value=None)
    return [
        namespace.static_options([VariableOption(text="(none)", value="")]).static_options_order("after"),
        one_of("training_job", "Job", f"label_values({{{of_any_job}, {NAMESPACE}}}, training_job)"),
        ranks.regex('/rank="(\\d+)"/').description(
            f"All is up to {RANKS_SHOWN}: suspects, halted ranks, stragglers, then the first few. Type any other."
        ),
        any_of("group", "Groups", f"label_values(nccl_last_completed_seqnum{{{RANKS}}}, group)", all_value=None),
        any_of("op", "Operation", f"label_values({LATENCY}{{{JOB}}}, op)"),
        any_of("size_class", "Size", f'label_values({LATENCY}{{{JOB}, op=~"$op"}}, size_class)'),
        one_of("method", "Timed by", f"label_values({LATENCY}{{{OPERATIONS}}}, method)"),
    ]


def _late(ranks: str) -> str:
    return f"nccl_rank:communication_ratio:bottom8{{{ranks}}} < 0.8 * scalar({MEDIAN_WAIT})"


def _ranks_worth_showing() -> str:
    """Panels select these by name, so they cost the same on a job of any size. Only small sets are read over time."""

    def ever(selector: str) -> str:
        return f"group by (rank) (last_over_time({selector}[$__range]))"

    def first(ranks: str) -> str:
        return ever(f'nccl_rank_info{{{JOB}, rank=~"{ranks}"}}')

    straggling = f'ALERTS{{{JOB}, alertname="NcclRankStraggling"}}'
    most_wanted_first = [
        f"topk(8, group by (rank) ({SUSPECTS}))",
        f"topk(4, {ever(SUSPECTS)})",
        first("[0-3]"),
        f"topk(4, group by (rank) (nccl_halted_info{{{JOB}}}))",
        f"group by (rank) (bottomk(4, {_late(JOB)}))",
        f"topk(4, {ever(straggling)})",
        first("[4-9]"),
        first("1[0-5]"),
    ]
    weighted = (f"{ranks} * {len(most_wanted_first) - place}" for place, ranks in enumerate(most_wanted_first))
    return f"topk({RANKS_SHOWN}, {' or '.join(weighted)})"


def _verdict() -> list[str | Line]:
    verdict = panels.sentence(
        "Verdict",
        "What the rules conclude at the end of the time range. A suspect is a rank, or a device of a node, that holds "
        "the others up. At most three are shown here.",
        job_sentences(JOB),
        empty="No such job at this time, or the rules are not loaded",
        states=colors.JOB_STATES,
    )
    with_frame = f'nccl_rank:suspect:info{{{JOB}, frame!=""}}'
    where = panels.sentence(
        "Line of code",
        "The innermost line of the job's own code on the suspect's stack, or the line that made its odd call.",
        f"topk(3, {say(with_frame, '{frame}')})"
        f"\nor on () {say(SUSPECTS, 'No stack: it exited, its GPU broke down, or the stacks collector is off')}",
        empty="No suspect",
    )
    watchdog = panels.number(
        "Watchdog in",
        "Time until PyTorch's watchdog ends the job, and with it the live evidence. 0 is overdue. "
        "Where the timeout cannot be seen, the rules' assumed one is used.",
        f"clamp_min(min({STALL_START} + nccl_job:stall_timeout_seconds:min{{{JOB}}}) - time(), 0)",
        unit="dthms",
        empty="No stall",
    )
    stalled_for = panels.number(
        "Stalled for",
        "Time since the rank that has waited longest last made progress.",
        f"time() - min({STALL_START})",
        unit="dthms",
        empty="No stall",
    )
    since = f"max by (rank, node) (last_over_time(nccl_rank:candidate:since_seconds{{{JOB}}}[$__range]))"
    named = f"group by (rank, node, state, frame, fault, basis) (last_over_time({SUSPECTS}[$__range]))"
    suspects = panels.table(
        "Suspects in this time range",
        "Up to 50 ranks that were named, newest first. They stay here after the watchdog has ended the job.",
        [
            RANK_COLUMN,
            NODE_COLUMN._replace(width=220),
            STATE_COLUMN._replace(width=150),
            Column("Line of code", "frame"),
            Column("Looks like a fault of", "fault", width=170),
            Column("Evidence", "basis", width=100),
            Column("Since", f"topk(50, {named} * on (rank, node) group_left () {since} * 1000)", "dateTimeAsIso", 180),
        ],
        sort_by="Since",
        empty="No rank was named",
    )
    return [
        Line(4, [(10, verdict), (8, where), (3, watchdog), (3, stalled_for)]),
        Line(4, [(24, suspects)]),
        Line(6, [(14, _calls()), (10, _breakdowns())]),
    ]


def _calls() -> panels.Panel:
    calls = f'group by (collective, op, shape, frame, rank) (nccl_waiting_call_group_size{{{JOB}, place="first"}})'
    counts = f"count without (rank) ({calls})"
    disputed = f"{counts} and on (collective) nccl_call:ranks:count{{{JOB}}}"
    return panels.table(
        "What the ranks wait in",
        "Each waiting rank's earliest collective. Two rows for one collective with another operation or size are a "
        "mismatch. Where calls differ or form a cycle, only those are shown; otherwise the 20 commonest.",
        [
            Column("Collective", "collective", width=170),
            Column("Operation", "op", width=130),
            Column("Size", "shape", width=160),
            Column("Called from", "frame"),
            Column("Ranks", f"topk(20, {disputed} or on () {counts})", "none", 80),
        ],
        sort_by="Ranks",
        empty="No rank waits in a recorded collective",
    )


def _breakdowns() -> panels.Panel:
    ever = f"last_over_time(nccl_node:breakdown:info{{{JOB}}}[$__range])"
    return panels.table(
        "Hardware as a stall began",
        "Ports in use and GPUs that broke down as the job's ranks stopped, in this time range. The rules name a node "
        "only where it is the only one.",
        [NODE_COLUMN, Column("Device", "device"), Column("What happened", "what"), RANK_COLUMN],
        rows=f"topk(20, group by (node, device, what, rank) ({ever}))",
        empty="Nothing broke down",
    )


def _state_codes() -> str:
    codes = " or ".join(
        f'(nccl_rank_state{{{RANKS}, state="{name}"}} == 1) * {state.code}'
        for name, state in colors.RANK_STATES.items()
    )
    return f"max by (rank) ({codes})"


def _in_rank_order(query: str) -> str:
    """Prometheus sorts series by their labels as text, which would put rank 10 before rank 2."""
    padded = f'label_replace({query}, "order", "000000$1", "rank", "(.*)")'
    return f'label_replace({padded}, "order", "$1", "order", ".*(.{{6}})")'


def _ranks() -> list[str | Line]:
    timeline = panels.timeline(
        "Rank states",
        "Look for the row that differs. A large job shows its outliers beside its first ranks: see Ranks, above.",
        "rank {{rank}}",
        _in_rank_order(_state_codes()),
        states=colors.RANK_STATES,
        empty=NEEDS_RANKS,
    )
    counts = panels.graph(
        "All ranks, by state",
        "Every rank of the job. A dip in the total is a node that Prometheus cannot see.",
        {"{{state}}": f"sum by (state) (nccl_job:ranks:sum{{{JOB}}} > 0)"},
        unit="none",
        empty=NEEDS_RANKS,
        stacked=True,
        line_colors={name: state.color for name, state in colors.RANK_STATES.items()},
    ).decimals(0)
    completed = panels.graph(
        "Last completed sequence number",
        "Each rank's highest, of the groups chosen above. Lines that go flat are a stall.",
        {"rank {{rank}}": _in_rank_order(f'max by (rank) (nccl_last_completed_seqnum{{{RANKS}, group=~"$group"}})')},
        unit="none",
        empty=NEEDS_PROBE,
        axis="fitted",
    )
    return [
        "Ranks",
        Line(11, [(16, timeline), (8, counts)]),
        Line(9, [(8, completed), (8, _behind()), (8, _stragglers())]),
        Line(6, [(24, _places())]),
    ]


def _places() -> panels.Panel:
    places = f"group by (rank, node, training_pod, local_rank, uuid, basis) (nccl_rank_info{{{RANKS}}})"
    state = f"{places} * on (rank) group_left () {_state_codes()}"
    return panels.table(
        "Where the ranks run",
        "The node, pod and GPU of each rank that is shown, worst state first.",
        [
            RANK_COLUMN,
            STATE_COLUMN._replace(source=state, unit="none"),
            NODE_COLUMN,
            Column("Pod", "training_pod"),
            Column("Local rank", "local_rank", width=100),
            UUID_COLUMN,
            Column("Evidence", "basis", width=100),
        ],
        sort_by="State",
        empty=NEEDS_RANKS,
    )


def _behind() -> panels.Panel:
    state = f"topk by (rank) (1, group by (rank, state) (nccl_rank_state{{{RANKS}}} == 1))"

    def own(metric: str) -> str:
        return f'max by (rank, group) ({metric}{{{RANKS}, group=~"$group"}})'

    leader = f"max by (group) (nccl_last_enqueued_seqnum{{{GROUPS}}})"
    enqueued = own("nccl_last_enqueued_seqnum")
    # A rank that is known from a log alone has no state.
    any_state = f"({state} or on (rank) group by (rank) ({enqueued}))"
    return panels.table(
        "Behind its group",
        "Collectives that another member of the group has entered and this rank has not. This is no verdict: a rank "
        "that is behind in one group may be waiting in another. While the job runs, nodes also differ because they "
        "are scraped at different moments.",
        [
            RANK_COLUMN._replace(width=70),
            STATE_COLUMN._replace(width=110),
            Column("Group", "group"),
            Column("Completed", own("nccl_last_completed_seqnum"), "none", 105),
            Column(
                "Behind",
                f"({leader} - on (group) group_right () {enqueued}) * on (rank) group_left (state) {any_state}",
                "none",
                95,
            ),
        ],
        sort_by="Behind",
        empty=NEEDS_PROBE,
    )


def _stragglers() -> panels.Panel:
    return panels.graph(
        "Stragglers: time spent in collectives",
        "The rank that arrives last waits least. A rank is drawn only while it is well below the job's median. "
        "On NCCL without timing this includes time in the GPU's queue, so it shows a late host but not a slow GPU.",
        {"job median": MEDIAN_WAIT, "rank {{rank}}": f"min by (rank) ({_late(RANKS)})"},
        unit="percentunit",
        empty=NEEDS_PROBE,
        line_colors={"job median": colors.UNKNOWN},
    )


def _pace() -> list[str | Line]:
    slowdown = panels.number(
        "Steps take longer by",
        "Against the job's best time in this attempt. It stays 0 for a difference under 10% or one that does not last, "
        "and for checkpoints, evaluation and compiling.",
        f"min(nccl_job_slowdown_ratio{{{JOB}}}) - 1",
        unit="percentunit",
        empty="Not known yet",
        bad_from=0.1,
    )
    reasons, late = f"nccl_job_slow_info{{{JOB}}}", f'nccl_rank_late_info{{{JOB}, doing!=""}}'
    why = panels.sentence(
        "Why it is slow",
        "As far as a single node can tell. `nccl-exporter inspect` compares the ranks of all nodes.",
        f"topk(2, {say(reasons, '{reason}')})\nor on () topk(2, {say(late, 'Time is lost while a rank {doing}')})",
        empty="No node sees a cause of slowness",
    )
    step_time = panels.graph(
        "Step time",
        "By the probe, which counts the optimizer's steps. Where it sees none, the time between two collectives.",
        {"{{unit}}": f"max by (unit) (nccl_job_step_seconds{{{JOB}}})"},
        unit="s",
        empty=NEEDS_PROBE,
        line_colors={"step": colors.GOOD, "collective": colors.STARTING},
    )
    activities = panels.graph(
        "Time by activity",
        "What the training thread does, averaged over the ranks chosen above. Other is mostly computing. On NCCL "
        "without timing, it includes waiting for the GPU while that communicates.",
        {"{{activity}}": f"avg by (activity) (rate(nccl_rank_activity_seconds_total{{{RANKS}}}[$__rate_interval]))"},
        unit="percentunit",
        empty=NEEDS_PROBE,
        stacked=True,
        line_colors=colors.ACTIVITIES,
    )
    return ["Pace", Line(4, [(5, slowdown), (19, why)]), Line(8, [(12, step_time), (12, activities)])]


def _collectives() -> list[str | Line]:
    rates = f'{LATENCY}{{{OPERATIONS}, method="$method"}}'
    percentiles = panels.graph(
        "Collective latency",
        "Percentiles over all nodes, for the operations and sizes chosen above. Latency includes waiting for the "
        "slowest rank. Only inspector and gpu_timing are exact. On NCCL it needs timing or NCCL Inspector.",
        {f"p{share}": f"histogram_quantile(0.{share}, sum by (le) ({rates}))" for share in (50, 90, 99)},
        unit="s",
        empty=NEEDS_TIMING,
        axis="log",
        line_colors={"p50": colors.GOOD, "p90": colors.STARTING, "p99": colors.CAUTION},
    )
    by_operation = panels.graph(
        "p90 by operation and size",
        "Which collectives are the slow ones.",
        {"{{op}} {{size_class}}": f"histogram_quantile(0.9, sum by (op, size_class, le) ({rates}))"},
        unit="s",
        empty=NEEDS_TIMING,
        axis="log",
    )
    spread = panels.buckets(
        "Latency heatmap",
        "Sampled collectives a second at each latency, for the operations and sizes chosen above.",
        f"sum by (le) ({rates})",
        unit="s",
        empty=NEEDS_TIMING,
    )
    bandwidth = panels.graph(
        "Bus bandwidth",
        "The median over nodes, comparable with nccl-tests' busbw.",
        {
            "{{op}} {{size_class}}": "max by (op, size_class) "
            f"(nccl_job:collective_bus_bandwidth_bytes_per_second:median{{{OPERATIONS}}})"
        },
        unit="Bps",
        empty="Needs NCCL Inspector, with its output under --logs",
    )
    return ["Collectives", Line(8, [(12, percentiles), (12, spread)]), Line(8, [(12, by_operation), (12, bandwidth)])]


def _training() -> list[str | Line]:
    step = f"nccl_training_step{{{JOB}}}"
    step_rate = panels.graph(
        "Step rate",
        "Training steps a minute, by the job's own log. A step count that starts again gives a gap.",
        {"steps a minute": f"max(deriv({step}[$__rate_interval]) >= 0) * 60"},
        unit="none",
        empty=NEEDS_LOGS,
        line_colors={"steps a minute": colors.GOOD},
    )
    loss = panels.graph(
        "Loss",
        "The last finite loss in the log, averaged where several nodes print one.",
        {"loss": f"avg(nccl_training_loss{{{JOB}}})"},
        unit="none",
        empty=NEEDS_LOGS,
        axis="fitted",
        line_colors={"loss": colors.GOOD},
    )
    return ["Training", Line(7, [(12, step_rate), (12, loss)])]
