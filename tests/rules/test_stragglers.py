"""A rank's share of time in communication, when its series is young, has gaps, restarts or ends. A sample is 5 s."""

import json
import subprocess

import pytest

from lab.prometheus import rule_files
from lab.toolchain import require

SHARES = "nccl_rank:communication_ratio:bottom8"
ALERTS = 'ALERTS{alertname="NcclRankStraggling"}'


def series(name, rank, values):
    return {"series": f'{name}{{training_job="llama",instance="{rank}",rank="{rank}"}}', "values": values}


def communicates(rank, values):
    return series("nccl_rank_communication_seconds_total", rank, values)


def ever(aggregate, query):
    return f"round({aggregate} by (rank) ({aggregate}_over_time({query}[1h])), 0.01)"


def check(query, at, **by_rank):
    samples = [{"labels": f'{{rank="{rank[1:]}"}}', "value": value} for rank, value in by_rank.items()]
    return {"expr": query, "eval_time": at, "exp_samples": samples}


PEERS = [
    communicates(0, "500+2.5x140"),
    communicates(1, "500+2.5x140"),
    {"series": 'nccl_exporter_build_info{instance="2",node="c"}', "values": "1x140"},
]
# Rank 2 communicates for half of its time, as its peers do.
INNOCENT = {
    "joins late": [communicates(2, "_x16 540+2.5x120")],
    "joins just before an evaluation": [communicates(2, "_x23 540 541 545+2.5x110")],
    "starts late": [communicates(2, "_x16 0+2.5x120")],
    "restarts": [communicates(2, "500+2.5x30 0+2.5x110")],
    "restarts after a pause": [communicates(2, "500+2.5x26 stale _x7 0 0 5+2.5x100")],
    "its exporter restarts": [communicates(2, "500+2.5x22 stale _x8 580+2.5x100")],
    "its series ends": [communicates(2, "500+2.5x28 stale")],
    "exits and lingers": [
        communicates(2, "500+2.5x20 550x120"),
        series("nccl_rank_exit_timestamp_seconds", 2, "_x21 100x120"),
    ],
    "exits and goes": [
        communicates(2, "500+2.5x20 550x20 stale"),
        series("nccl_rank_exit_timestamp_seconds", 2, "_x21 100x20 stale"),
    ],
}
# Rank 2 communicates for a tenth of its time, and must be seen to by then.
LATE = {
    "in a job a minute old": ("0+0.5x140", "1m"),
    "40 s after it joins": ("_x16 100+0.5x120", "2m"),
    "a minute after it restarts": ("500+2.5x23 0+0.5x110", "3m"),
    "through a failed scrape": ("0+0.5x35 stale 18.5+0.5x100", "3m"),
}


def run(promtool, folder, tests):
    suite = {
        "rule_files": [str(path) for path in rule_files() if path.name.startswith(("settings", "nodes", "jobs"))],
        "evaluation_interval": "20s",
        "group_eval_order": ["nccl-settings", "nccl-nodes", "nccl-jobs", "nccl-performance"],
        "tests": [
            {"name": name, "interval": "5s", "input_series": [*PEERS, *inputs], "promql_expr_test": checks}
            for name, inputs, checks in tests
        ],
    }
    (folder / "suite.yml").write_text(json.dumps(suite))
    done = subprocess.run(
        [require(promtool), "test", "rules", folder / "suite.yml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


both_versions = pytest.mark.parametrize("promtool", ["promtool", "promtool-2.42"])


@both_versions
def test_an_innocent_rank_never_looks_late(tmp_path, promtool):
    checks = [check(ever("min", SHARES), "10m", r0=0.5, r1=0.5, r2=0.5), check(ever("max", ALERTS), "10m")]
    run(promtool, tmp_path, [(name, inputs, checks) for name, inputs in INNOCENT.items()])


@both_versions
def test_a_straggler_with_a_young_series_is_measured_and_warned_of(tmp_path, promtool):
    shares = f"round(min by (rank) ({SHARES}), 0.01)"
    firing = check('count by (rank) (ALERTS{alertname="NcclRankStraggling",alertstate="firing"})', "8m", r2=1)
    tests = [
        (name, [communicates(2, values)], [check(shares, by, r0=0.5, r1=0.5, r2=0.1), firing])
        for name, (values, by) in LATE.items()
    ]
    run(promtool, tmp_path, tests)
