"""Runs simulated incidents through the shipped rules in promtool, and reports what they concluded."""

import json
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lab.prometheus import DEPLOY
from lab.simulation.faults import HARMLESS, KINDS
from lab.simulation.incidents import DURATION, Incident, simulate
from lab.toolchain import require
from rules.sharding import PAGING_METRICS

RULES = [DEPLOY / "prometheus" / name for name in ("settings.rules.yml", "stalls.rules.yml")]
PAGE = 'ALERTS{alertname="NcclJobStalled",alertstate="firing"}'
_NEED_ALL_IN_SIGHT = ("graph_replay", "late_start", "all_spin")
QUESTIONS = {
    "named": "min by (training_job, rank) (min_over_time(timestamp(nccl_rank:suspect:info)[1h:10s]))",
    "node": "min by (training_job, node) (min_over_time(timestamp(nccl_node:suspect:info)[1h:10s]))",
    "paged": f"min by (training_job) (min_over_time(timestamp({PAGE})[1h:10s]))",
    "pages": 'count by (training_job) (max_over_time(count_values without () ("began", ALERTS_FOR_STATE{alertname="NcclJobStalled"})[1h:10s]))',
    "unreachable": 'group by (training_job, node) (ALERTS{alertname="NcclRanksUnreachable",alertstate="firing"})',
    # These four are of the incident's last moment.
    "suspect": "group by (training_job, rank, node, state) (nccl_rank:suspect:info)",
    "broken": "group by (training_job, node) (nccl_node:suspect:info)",
    "dispute": "group by (training_job, cause) (nccl_job:dispute:info)",
    "fault": f"group by (training_job, fault) ({PAGE})",
}


@dataclass
class Outcome:
    incident: Incident
    named_at: dict = field(default_factory=dict)  # by rank
    node_named_at: dict = field(default_factory=dict)
    paged_at: float | None = None
    pages: int = 0
    unreachable: set = field(default_factory=set)
    at_the_end: dict = field(default_factory=lambda: defaultdict(list))  # labels, by question

    @property
    def last_word(self):
        """What the open page says as the incident ends. Its cause is put as the responder would store it."""
        found = self.at_the_end
        causes = ["hardware" for _ in found["broken"]] + [each["state"] for each in found["suspect"]]
        causes += [each["cause"] for each in found["dispute"]]
        return {
            "ranks": sorted(int(each["rank"]) for each in found["suspect"]),
            "nodes": sorted({each["node"] for each in found["suspect"] + found["broken"]}),
            "cause": next(iter(causes), "unknown"),
            "fault": next((each["fault"] for each in found["fault"]), None),
        }

    @property
    def on_page(self):
        """The ranks in the notification, which is sent as the page opens."""
        return {rank for rank, at in self.named_at.items() if self.paged_at and at <= self.paged_at}

    @property
    def innocents(self):
        """Named at any time. A checkpointing rank does hold the others up, but must not be paged about."""
        ranks = self.on_page if self.incident.fault in HARMLESS else self.named_at.keys() - self.incident.culprits
        return ranks | self.node_named_at.keys() - {self.incident.broken_node}

    @property
    def all_in_sight(self):
        return "missing_node" not in self.incident.disturbances

    @property
    def pages_due(self):
        """One, unless nothing is wrong, or no rank in sight is sure to wait."""
        incident = self.incident
        is_seen = incident.waiters_in_sight or (incident.fault in _NEED_ALL_IN_SIGHT and self.all_in_sight)
        if incident.fault == "no_recorder" and not self.all_in_sight:
            return 0  # Passive evidence with no suspect pages at half the timeout, after the story's end.
        return int(incident.fault not in HARMLESS and is_seen)

    @property
    def exact(self):
        """The page has the culprits and the broken node, of which there may be none."""
        nodes = {node for node, at in self.node_named_at.items() if self.paged_at and at <= self.paged_at}
        is_right = (self.on_page, nodes) == (self.incident.culprits, {self.incident.broken_node} - {None})
        return is_right and self.pages == (self.incident.fault not in HARMLESS)

    @property
    def in_time(self):
        return bool(self.pages) and self.paged_at - self.incident.at <= (KINDS[self.incident.fault].paged_within or 0)

    @property
    def agrees_with_judge(self):
        return self.named_at.keys() <= self.incident.judged and self.node_named_at.keys() <= self.incident.judged_nodes

    @property
    def innocents_on_nodes(self):
        return self.incident.named_by_nodes - self.incident.may_be_named


def replay(seeds, program="promtool", *, new_kernel=False):
    incidents = (simulate(seed, PAGING_METRICS, new_kernel=new_kernel) for seed in seeds)
    outcomes = {incident.name: Outcome(incident) for incident in incidents}
    series = [entry for outcome in outcomes.values() for entry in input_series(outcome.incident.scrapes)]
    for labels, value in ask(series, QUESTIONS, DURATION, program=program):
        outcome = outcomes[labels["training_job"]]
        match labels["question"]:
            case "named":
                outcome.named_at[int(labels["rank"])] = value
            case "node":
                outcome.node_named_at[labels["node"]] = value
            case "paged":
                outcome.paged_at = value
            case "pages":
                outcome.pages = int(value)
            case "unreachable":
                outcome.unreachable.add(labels["node"])
            case question:
                outcome.at_the_end[question].append(labels)
    return list(outcomes.values())


def input_series(scrapes_by_node):
    """As Prometheus stores them: a sample at each scrape, and a stale marker at the first scrape without one."""
    for node, scrapes in scrapes_by_node.items():
        for name, labels in dict.fromkeys(key for scrape in scrapes.values() for key in scrape):
            values, position, present = [], 0, False
            for at, scrape in scrapes.items():
                value = scrape.get((name, labels))
                if value is not None or present:
                    values += [f"_x{at - position}", "stale" if value is None else repr(value)]
                    position = at + 1
                present = value is not None
            selector = ",".join(f"{label}={json.dumps(text)}" for label, text in (*labels, ("instance", node)) if text)
            yield {"series": f"{name}{{{selector}}}", "values": " ".join(values)}


def _groups_of(rule_files):
    names = [name for path in rule_files for name in re.findall(r"- name: (\S+)", path.read_text())]
    return sorted(names, key=lambda name: (name != "nccl-settings", name != "nccl-stalls"))


def ask(series, questions, seconds, *, interval=1, program="promtool", rule_files=RULES, more_rules=(), turn=10):
    """promtool has no way to print a result but to expect none, and fail."""
    query = " or ".join(f'label_replace({text}, "question", "{name}", "", "")' for name, text in questions.items())
    check = {"expr": query, "eval_time": f"{seconds}s", "exp_samples": []}
    suite = {
        "rule_files": [*map(str, rule_files), "more.yml"],
        "evaluation_interval": f"{turn}s",
        "group_eval_order": [*_groups_of(rule_files), "more"],
        "tests": [{"interval": f"{interval}s", "input_series": series, "promql_expr_test": [check]}],
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "suite.yml"
        path.write_text(json.dumps(suite))
        more = {"name": "more", "interval": "1m", "rules": list(more_rules)}
        path.with_name("more.yml").write_text(json.dumps({"groups": [more]}))
        command, env = [require(program), "test", "rules", path], {**os.environ, "GOGC": "400"}  # It runs faster so.
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    _, got, answers = (done.stdout + done.stderr).partition("got: ")
    assert got or done.returncode == 0, done.stdout + done.stderr
    for labels, value in re.findall(r"\{(.*?)\} ([\dE.+-]+)", answers):
        yield dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value)
