"""Which rules go into which file and group, and in what order."""

from rules import (
    alone,
    attempts,
    calls,
    clocks,
    dashboards,
    excuses,
    exporters,
    failures,
    goodput,
    gpus,
    halted,
    hardware,
    jobs,
    page,
    performance,
    responder,
    settings,
    suspects,
    timeouts,
    waiters,
)
from rules.model import Group, RuleFile

_STALLS = [
    *clocks.RULES,
    *attempts.RULES,
    *halted.WHO_IS_HALTED,
    *alone.WITH_UNSURE_WAITERS,
    *waiters.RULES,
    *halted.WHO_IS_AWAITED,
    *calls.RULES,
    *alone.WITH_SURE_WAITERS,
    *hardware.RULES,
    *suspects.RULES,
    *page.RULES,
    *failures.RULES,
    *timeouts.RULES,
]

FILES = [
    RuleFile(
        "settings.rules.yml",
        "Every threshold of the other rule files, and the bases of their links. They are set nowhere else.",
        [Group("nccl-settings", "10s", settings.RULES)],
        advice="These are the defaults: edit the values in the copy that your Prometheus loads, and carry them over "
        "when you upgrade. With Helm, set prometheusRule.settings instead.",
    ),
    RuleFile(
        "stalls.rules.yml",
        """Joins what each node sees into one verdict per job, and pages on it. Needs settings.rules.yml.
        Each rule reads the ones above it, so they share a group and their order matters.""",
        [Group("nccl-stalls", "10s", _STALLS)],
    ),
    RuleFile(
        "jobs.rules.yml",
        "Jobs that failed, do nothing, or run badly. None of these pages. Needs the other rule files.",
        [
            Group("nccl-jobs", "30s", [*jobs.RULES, *excuses.WARNINGS]),
            Group("nccl-performance", "1m", performance.RULES),
        ],
    ),
    RuleFile(
        "goodput.rules.yml",
        """Gives every second of every job to one phase, for the Goodput dashboard and `nccl-exporter goodput`.
        Needs stalls.rules.yml. The rules read their own earlier results, so their order matters.""",
        [Group("nccl-goodput", "30s", goodput.RULES)],
    ),
    RuleFile(
        "nodes.rules.yml",
        """GPUs and the exporter itself. None of these pages: a fault that stops a job is paged as that job's stall.
        Needs settings.rules.yml.""",
        [Group("nccl-nodes", "30s", [*exporters.TARGETS, *gpus.RULES, *exporters.RULES])],
    ),
    RuleFile(
        "responder.rules.yml",
        "The optional responder, and the nodes that it keeps finding at fault. Needs settings.rules.yml.",
        [Group("nccl-responder", "1m", responder.RULES)],
    ),
    RuleFile(
        "dashboards.rules.yml",
        """Series that the dashboards draw over time, and that a large job has too many of to add up on each refresh.
        No alert reads them.""",
        [Group("nccl-dashboards", "30s", dashboards.RULES)],
    ),
]
