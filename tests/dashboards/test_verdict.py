"""Every sentence of the Verdict panel, and the state that the Fleet dashboard gives the same job."""

import json
import subprocess

import pytest

from grafana.colors import JOB_STATES
from grafana.verdict import job_sentences, job_state
from lab.toolchain import require
from rules import failures
from rules.model import Group, RuleFile
from rules.writer import to_yaml

JOB = 'training_job="llama"'
STARTED = ("nccl_job:start_timestamp_seconds:max", "", 100)
WAITERS = ("nccl_job:waiting_ranks:sum", "", 7)


def ranks(state):
    return "nccl_job:ranks:sum", f'state="{state}"', 8


def suspect(rank, state):
    return "nccl_rank:suspect:info", f'rank="{rank}", node="n1", state="{state}"', 1


def failure(cause, at, instance="a"):
    return "nccl_last_failure_timestamp_seconds", f'cause="{cause}", instance="{instance}"', at


def blame(rank, instance):
    return "nccl_failure_suspect_info", f'rank="{rank}", cause="cuda_oom", instance="{instance}"', 1


def firing(alert, labels=""):
    return "ALERTS", f'alertname="{alert}", alertstate="firing", {labels}', 1


CASES = [
    ([ranks("terminating"), suspect(2, "exited")], "terminating", ["Being stopped by its scheduler"]),
    ([suspect(2, "stuck"), suspect(7, "exited"), WAITERS], "stalled", ["Rank 2 on n1: stuck", "Rank 7 on n1: exited"]),
    ([suspect(2, "mismatch")], "stalled", ["Rank 2 on n1 made a different call"]),
    ([("nccl_node:unreachable_ranks:max", 'node="n2"', 8), WAITERS], "unreachable", ["Node n2 is unreachable"]),
    ([firing("NcclJobStalled"), WAITERS], "stalled", ["Stalled: no rank can be named"]),
    ([WAITERS, ranks("waiting")], "waiting", ["Ranks are waiting: no suspect yet"]),
    ([firing("NcclJobStalled"), ranks("running")], "running", ["Running"]),
    (
        [firing("NcclRankStraggling", 'rank="3", node="n1"'), ranks("running")],
        "straggling",
        ["Running, slowed by rank 3 on n1"],
    ),
    (
        [("nccl_job_slowdown_ratio", 'node="n1"', 1.3), ranks("running")],
        "slow",
        ["Running, but more slowly than it did"],
    ),
    ([("nccl_job_slowdown_ratio", 'node="n1"', 1), ranks("running")], "running", ["Running"]),
    ([STARTED, failure("collective_timeout", 150), failure("cuda_oom", 160, "b")], "failed", ["Failed: cuda_oom"]),
    ([failure("cuda_oom", 150), blame(4, "a")], "failed", ["Failed: cuda_oom, logs blame rank 4"]),
    (
        [failure("cuda_oom", 150), failure("cuda_oom", 150, "b"), blame(4, "a"), blame(9, "b")],
        "failed",
        ["Failed: cuda_oom"],
    ),
    ([failure("collective_timeout", 150), failure("cuda_error", 200, "b")], "failed", ["Failed: collective_timeout"]),
    ([failure("nccl_error", 150), failure("terminated", 160, "b")], "ended", ["Stopped by a scheduler or a person"]),
    ([failure("host_oom", 170), failure("terminated", 160, "b")], "failed", ["Failed: host_oom"]),
    ([STARTED, failure("cuda_oom", 50), ranks("starting")], "starting", ["Starting"]),
    ([STARTED, failure("cuda_oom", 150), ranks("running")], "running", ["Running"]),
    ([ranks("busy")], "paused", ["Paused: no rank waits for another"]),
    ([ranks("unknown")], "unknown", ["Unknown: its ranks cannot be seen well enough"]),
    ([ranks("exited")], "ended", ["Ended"]),
    ([failure("cuda_oom", 150), ("nccl_training_step", "", "1+1")], "unknown", ["Unknown: seen in its logs alone"]),
]


def as_promtool_test(series, state, sentences):
    code = JOB_STATES[state].code
    expectations = {
        job_sentences(JOB): [{"labels": f'{{text="{text}"}}', "value": code} for text in sentences],
        job_state(JOB): [{"labels": f"{{{JOB}}}", "value": code}],
    }
    return {
        "name": sentences[0],
        "interval": "1m",
        "input_series": [
            {"series": f"{name}{{{JOB}, {labels}}}", "values": f"{value}x20"} for name, labels, value in series
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": "20m", "exp_samples": found} for query, found in expectations.items()
        ],
    }


@pytest.mark.parametrize("promtool", ["promtool", "promtool-2.42"])
def test_each_situation_gets_its_sentence_and_state(tmp_path, promtool):
    suite = tmp_path / "suite.yml"
    rules = tmp_path / "failures.rules.yml"
    rules.write_text(to_yaml(RuleFile(rules.name, "The root cause alone.", [Group("failures", "1m", failures.RULES)])))
    suite.write_text(json.dumps({"rule_files": [str(rules)], "tests": [as_promtool_test(*case) for case in CASES]}))
    done = subprocess.run([require(promtool), "test", "rules", suite], capture_output=True, text=True, check=False)
    assert done.returncode == 0, [
        line[:200] for line in (done.stdout + done.stderr).splitlines() if "group by" not in line
    ]
