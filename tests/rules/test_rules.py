"""Runs the promtool tests beside this file, and holds the rule files to their conventions."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from urllib.parse import quote_plus

import pytest
import yaml

from lab.dashboards import load_runbooks
from lab.prometheus import DEPLOY, rule_files, tuned_rules
from lab.reference import declared_metrics
from lab.toolchain import require
from nccl_exporter.events.logs import Cause
from nccl_exporter.responder.metrics import Counters
from rules import failures

SUITES = sorted(Path(__file__).parent.glob("*.test.yml"))
RULES = [
    rule for path in rule_files() for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]
]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
RECORDED = {rule["record"] for rule in RULES if "record" in rule}
DOCS = DEPLOY.parent / "docs"


def promtool(*arguments, program="promtool"):
    done = subprocess.run([require(program), *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def load(name):
    # Dumped and read again, so that no part is shared through an anchor.
    suite = json.loads(json.dumps(yaml.safe_load((Path(__file__).parent / name).read_text())))
    return suite | {"rule_files": [str(path) for path in rule_files()]}


def run(suite, folder):
    (folder / "suite.yml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", folder / "suite.yml")


@pytest.mark.parametrize("program", ["promtool", "promtool-2.42"])
def test_the_rules_pass_their_promtool_tests(program):
    promtool("check", "rules", "--lint=all", "--lint-fatal", *rule_files(), program=program)
    promtool("test", "rules", *SUITES, program=program)


@pytest.mark.parametrize("name", ["stalls.test.yml", "jobs.test.yml", "nodes.test.yml"])
def test_alerts_keep_the_cluster_and_ignore_labels_that_the_scrape_adds(name, tmp_path):
    suite = load(name)
    for test in suite["tests"]:
        for series in test.get("input_series", ()):
            node = re.search(r'instance="(\w)', series["series"])[1]
            added = f'cluster="east",namespace="monitoring",pod="exporter-{node}",node="{node}",'
            series["series"] = series["series"].replace("node=", "exported_node=").replace("{", "{" + added)
        for check in test.get("alert_rule_test", ()):
            for alert in check["exp_alerts"]:
                alert["exp_labels"]["cluster"] = "east"
                link, has_range, time_range = alert["exp_annotations"]["dashboard_url"].partition("&from=")
                alert["exp_annotations"]["dashboard_url"] = f"{link}&var-cluster=east{has_range}{time_range}"
                if text := alert["exp_annotations"].get("description"):
                    alert["exp_annotations"]["description"] = text.replace(
                        " 'ml/llama'", " --cluster='east' 'ml/llama'"
                    )
        for check in test.get("promql_expr_test", ()):
            check["expr"] = check["expr"].replace("by (training_job", "by (cluster, training_job")
            for sample in check["exp_samples"]:
                sample["labels"] = sample["labels"].replace("training_job=", 'cluster="east",training_job=')
    run(suite, tmp_path)


def test_in_shadow_mode_nothing_fires_and_the_documented_query_counts_what_would_have(tmp_path):
    count = re.search(r"```promql\n(.*?shadow.*?)```", (DOCS / "alerts.md").read_text(), re.DOTALL)[1]
    suite = load("stalls.test.yml")
    stall = suite["tests"][0]["input_series"]
    for series in stall:
        if series["series"].startswith(("nccl_waiting_ranks", "nccl_halted")):
            value = series["values"].split("x")[0]
            series["values"] = f"{value}x9 stale _x19 {value}x9 stale"
    timeout = {"series": 'nccl_last_timeout_timestamp_seconds{training_job="other"}', "values": "0x99"}
    counts = [
        {"labels": '{alertname="NcclJobStalled",training_namespace="ml"}', "value": 2},
        {"labels": '{alertname="NcclWatchdogTimeout"}', "value": 1},
    ]
    checks = [
        {"expr": 'count_over_time(ALERTS{alertstate="firing"}[1h])', "eval_time": "15m", "exp_samples": []},
        {"expr": count, "eval_time": "15m", "exp_samples": counts},
    ]
    suite["rule_files"] = [str(path) for path in tuned_rules(tmp_path, shadow_mode=1)]
    suite["tests"] = [{"interval": "10s", "input_series": [*stall, timeout], "promql_expr_test": checks}]
    run(suite, tmp_path)


def test_links_follow_the_settings_and_a_job_name_stays_text(tmp_path):
    name = 'a&b "c" {{ 1 }} \';$(id) %s\\'
    suite = load("stalls.test.yml")
    links = {"runbook_url": "https://wiki.example/nccl", "grafana_url": "https://grafana.example"}
    suite["rule_files"] = [str(path) for path in tuned_rules(tmp_path, prometheus_url="http://p:9090", **links)]
    test, *_ = suite["tests"]
    for series in test["input_series"]:
        series["series"] = series["series"].replace('"llama"', json.dumps(name))
    page = next(check for check in test["alert_rule_test"] if check["exp_alerts"])
    page["exp_alerts"][0]["exp_labels"]["training_job"] = name
    command = r"""nccl-exporter inspect --prometheus 'http://p:9090' 'ml/a&b "c" {{ 1 }} '\'';$(id) %s'\\''"""
    assert shlex.split(command)[-1] == f"ml/{name}"
    text, _, _ = page["exp_alerts"][0]["exp_annotations"]["description"].partition("nccl-exporter inspect")
    page["exp_alerts"][0]["exp_annotations"] |= {
        "description": text + command,
        "summary": f"Job ml/{name} is stalled: rank 10 on b is stuck",
        "runbook_url": "https://wiki.example/nccl#nccljobstalled",
        "dashboard_url": f"https://grafana.example/d/nccl-job?var-training_namespace=ml&var-training_job={quote_plus(name)}&from=-3580000&to=20000",
    }
    run(suite | {"tests": [test | {"alert_rule_test": [page]}]}, tmp_path)


@pytest.mark.parametrize("name", ALERTS)
def test_every_alert_has_a_firing_test_a_silent_test_and_a_runbook(name):
    checks = [
        check for path in SUITES for test in load(path.name)["tests"] for check in test.get("alert_rule_test", ())
    ]
    assert {bool(check["exp_alerts"]) for check in checks if check["alertname"] == name} == {True, False}
    [panel] = [each for each in load_runbooks()["panels"] if each["title"] == name]
    assert re.search(r"/d/nccl-runbooks\?viewPanel=(\d+)", ALERTS[name]["annotations"]["runbook_url"])[1] == str(
        panel["id"]
    )
    assert "**Act.**" in panel["options"]["content"]
    entry = (DOCS / "runbooks.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]
    assert all(f"**{part}.**" in entry for part in ("Meaning", "Confirm", "Act"))
    assert f"`{name}`" in (DOCS / "alerts.md").read_text()


def test_rules_read_only_what_is_exported_or_recorded():
    declared = [*declared_metrics(), *Counters().declared]
    known = RECORDED | {metric.name for metric in declared}
    known |= {
        f"{metric.name}_{part}"
        for metric in declared
        if metric.kind == "histogram"
        for part in ("sum", "count", "bucket")
    }
    used = {name for rule in RULES for name in re.findall(r"\bnccl_[\w:]*\w", json.dumps(rule).replace("\\n", " "))}
    assert used - {Cause.NCCL_ERROR} <= known


def test_the_rules_rank_every_cause_that_a_log_can_give():
    [rule] = [each for each in failures.RULES if getattr(each, "name", "") == "nccl_job:root_cause:timestamp_seconds"]
    assert set(re.findall(r'cause="(\w+)"', rule.expr)) == set(Cause) - {Cause.NONE}


def test_every_setting_is_used_and_documented():
    readers = json.dumps([(rule["expr"], rule.get("labels"), rule.get("annotations")) for rule in RULES])
    settings = [name for name in RECORDED if name.startswith("nccl_setting:")]
    assert [name for name in settings if name not in readers] == []
    assert [name for name in settings if f"`{name.partition(':')[2]}`" not in (DOCS / "alerts.md").read_text()] == []


def test_paging_needs_no_series_that_can_be_switched_off():
    assert not any(re.search(r"nccl_last_\w+_seqnum", path.read_text()) for path in rule_files())
