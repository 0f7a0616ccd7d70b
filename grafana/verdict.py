"""A job's state as PromQL over the recording rules, so that the Fleet and Job dashboards always agree."""

import re
from typing import NamedTuple

from grafana.colors import JOB_STATES
from nccl_exporter.outputs.words import EXCUSES
from rules.excuses import EXCUSED
from rules.page_text import DEEDS, DISPUTES

JOB_LABELS = "cluster, training_namespace, training_job"
# More sentences than this do not fit in a panel.
_MOST_SENTENCES = 3


class _Case(NamedTuple):
    state: str
    query: str
    sentence: str  # with labels in braces


def root_failure(job: str) -> str:
    """The root cause that the timeout page gives, unless the job has started again since."""
    root = f"nccl_job:root_cause:timestamp_seconds{{{job}}}"
    return f"({root} unless {root} < on ({JOB_LABELS}) group_left () nccl_job:start_timestamp_seconds:max{{{job}}})"


def _cases(job: str) -> list[_Case]:
    """The first that holds for a job decides."""
    same_job = f"on ({JOB_LABELS})"

    def ranks(states: str) -> str:
        return f'nccl_job:ranks:sum{{{job}, state=~"{states}"}} > 0'

    def firing(alert: str) -> str:
        return f'ALERTS{{{job}, alertname="{alert}", alertstate="firing"}}'

    # A job that is known from its log alone has no ranks to say that it runs again, but it has steps.
    step = f"nccl_training_step{{{job}}}"
    latest = f"max by ({JOB_LABELS}) (nccl_last_failure_timestamp_seconds{{{job}}})"
    recovered = f"{step} != {step} offset 5m and {same_job} {latest} < time() - 600"
    failure = f"{root_failure(job)} unless {same_job} ({ranks('running')} or {recovered})"
    terminated = f'nccl_job:root_cause:timestamp_seconds{{{job}, cause="terminated"}}'
    blamed = f"nccl_rank:root_suspect:info{{{job}}}"
    paged = f'ALERTS{{{job}, alertname="NcclJobStalled"}}'  # In shadow mode it stays pending.
    suspect = f"nccl_rank:suspect:info{{{job}"
    return [
        _Case("terminating", ranks("terminating"), "Being stopped by its scheduler"),
        *(
            _Case("paused", f'{EXCUSED}{{{job}, reason="{excuse}"}}', f"Paused {words} rank {{rank}} on {{node}}")
            for excuse, words in EXCUSES.items()
        ),
        *(
            _Case("stalled", f'{suspect}, state="{state}"}}', f"Rank {{rank}} on {{node}} {deed}")
            for state, deed in DEEDS.items()
        ),
        _Case("stalled", f"{suspect}}}", "Rank {rank} on {node}: {state}"),
        _Case("stalled", f"nccl_node:suspect:info{{{job}}}", "On {node}, {device} {what}"),
        *(
            _Case("stalled", f'nccl_job:dispute:info{{{job}, cause="{cause}"}}', sentence)
            for cause, sentence in DISPUTES.items()
        ),
        _Case("unreachable", f"nccl_node:unreachable_ranks:max{{{job}}}", "Node {node} is unreachable"),
        _Case(
            "stalled",
            f"{paged} and {same_job} nccl_job:waiting_ranks:sum{{{job}}}",
            "Stalled: no rank can be named",
        ),
        _Case("waiting", f"nccl_job:waiting_ranks:sum{{{job}}}", "Ranks are waiting: no suspect yet"),
        _Case("ended", f"({failure}) and {terminated}", "Stopped by a scheduler or a person"),
        _Case(
            "failed", f"{blamed} and on ({JOB_LABELS}, cause) ({failure})", "Failed: {cause}, logs blame rank {rank}"
        ),
        _Case("failed", failure, "Failed: {cause}"),
        _Case("straggling", firing("NcclRankStraggling"), "Running, slowed by rank {rank} on {node}"),
        _Case(
            "slow",
            f"min by ({JOB_LABELS}) (nccl_job_slowdown_ratio{{{job}}}) > 1 and {same_job} {ranks('running')}",
            "Running, but more slowly than it did",
        ),
        _Case("running", ranks("running"), "Running"),
        _Case("starting", ranks("starting"), "Starting"),
        _Case("paused", ranks("busy|stuck|unresponsive"), "Paused: no rank waits for another"),
        _Case("unknown", ranks("unknown|waiting"), "Unknown: its ranks cannot be seen well enough"),
        _Case("ended", ranks("exited"), "Ended"),
        _Case(
            "unknown",
            f'{step} or nccl_job:world_size:max{{{job}}} or nccl_watchdog_timeouts_total{{{job}, rank=~"0|"}}',
            "Unknown: seen in its logs alone",
        ),
    ]


def job_state(job: str) -> str:
    """For each job that the matchers `job` select, the code of its state."""
    return "\nor ".join(
        f"group by ({JOB_LABELS}) ({case.query}) * {JOB_STATES[case.state].code}" for case in _cases(job)
    )


def job_sentences(job: str) -> str:
    """The same for one job, put into words in the label `text`."""
    said = "\nor on () ".join(
        f"{say(case.query, case.sentence)} * {JOB_STATES[case.state].code}" for case in _cases(job)
    )
    return f"topk({_MOST_SENTENCES}, {said})"


def say(query: str, sentence: str) -> str:
    """Series of value 1 whose only label, `text`, is the sentence with the query's labels filled in."""
    labels = re.findall(r"{(\w+)}", sentence)
    if not labels:
        return f'label_replace(group({query}), "text", "{sentence}", "", "")'
    sources = ", ".join(f'"{label}"' for label in labels)
    joined = f'label_join(group by ({", ".join(labels)}) ({query}), "text", ";", {sources})'
    template = sentence.format_map({label: f"${position}" for position, label in enumerate(labels, start=1)})
    pattern = ";".join("(.*)" for _ in labels)
    return f'group by (text) (label_replace({joined}, "text", "{template}", "text", "{pattern}"))'
