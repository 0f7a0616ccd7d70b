"""What the rules, the dashboards and the chart offer."""

import json
import re
import subprocess

import yaml

from lab.dashboards import load_dashboards
from lab.prometheus import DEPLOY, rule_files, tuned_rules
from lab.toolchain import require
from tests.contract.live_jobs import stall

CHART = DEPLOY / "helm/nccl-exporter"


def _groups():
    return [group for path in rule_files() for group in yaml.safe_load(path.read_text())["groups"]]


def alerts_and_settings(_):
    rules = [rule for group in _groups() for rule in group["rules"]]
    for rule in rules:
        if name := rule.get("alert"):
            yield f"alert {name}"
            yield from (f"alert-annotation {name} {key}" for key in rule["annotations"])
            yield from _labels(name, {key: value for key, value in rule["labels"].items() if "{{" not in value})
        elif rule["record"].startswith("nccl_setting:"):
            yield f"setting {rule['record']}"
    # Most labels come out of the expression. promtool holds the rules to what these suites expect.
    for path in (DEPLOY.parent / "tests/rules").glob("*.test.yml"):
        for test in yaml.safe_load(path.read_text())["tests"]:
            for check in test.get("alert_rule_test", ()):
                for alert in check["exp_alerts"]:
                    yield from _labels(check["alertname"], alert["exp_labels"])


def _labels(alert, labels):
    for label, value in labels.items():
        yield f"alert-label {alert} {label}"
        if label in ("severity", "fault", "follows"):
            yield f"value {alert} {label}={value}"


def evaluated_rules(folder):
    """What the rules make of a stall and then its timeout, of a stopped job's timeout, and of waits with no suspect."""
    stalled = stall(lambda rank: rank.pause()).scrape().samples
    series = {_selector(sample.name, sample.labels): f"{sample.value}x20" for sample in stalled}
    del series["nccl_exporter_time_seconds{}"]  # The times below are by promtool's clock.
    stopped, lost, waiting = ({"training_namespace": "team", "training_job": name} for name in "abc")
    series |= {
        _selector("nccl_last_timeout_timestamp_seconds", {**stopped, "training_job": "llama"}): "_x15 150x5",
        _selector("nccl_last_timeout_timestamp_seconds", stopped): "_x15 150x5",
        _selector("nccl_job_ranks", {**stopped, "node": "node-a", "state": "terminating"}): "1x20",
        _selector("nccl_job_live_ranks", {**lost, "node": "node-b"}): "8 stale",
        _selector("nccl_waiting_ranks", {**waiting, "node": "node-a", "op": "barrier", "basis": "probe"}): "8x20",
        _selector("nccl_stall_start_timestamp_seconds", {**waiting, "node": "node-a"}): "0x20",
    }
    for rules in (rule_files(), tuned_rules(folder, shadow_mode=1)):
        for labels in _evaluate(rules, series, folder):
            name = labels.pop("__name__")
            if name == "ALERTS":
                yield from _labels(labels.pop("alertname"), labels)
            else:
                yield from (f"series {name} {label}" for label in labels)


def _evaluate(rules, series, folder):
    # promtool prints what a query gives only when it expected something else.
    check = {"expr": '{__name__=~"nccl_.+:.+|ALERTS"}', "eval_time": "190s", "exp_samples": []}
    inputs = [{"series": selector, "values": values} for selector, values in series.items()]
    suite = {
        "rule_files": [str(path) for path in rules],
        "evaluation_interval": "10s",
        "tests": [{"interval": "10s", "input_series": inputs, "promql_expr_test": [check]}],
    }
    (folder / "suite.yml").write_text(yaml.safe_dump(suite))
    done = subprocess.run([require("promtool"), "test", "rules", folder / "suite.yml"], capture_output=True, text=True)
    found = re.findall(r'\{(__name__=".*?)\}', done.stdout + done.stderr)
    return [dict(re.findall(r'(\w+)="(.*?)"', labels)) for labels in found]


def _selector(name, labels):
    return name + "{" + ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"


def dashboards(_):
    return [f"dashboard {uid}" for uid in load_dashboards()]


def chart_values(_):
    """A value counts if it has a default and the schema admits it."""
    schema = json.loads((CHART / "values.schema.json").read_text())

    def walk(values, section, prefix):
        for key, rule in section.get("properties", {}).items():
            if "$ref" in rule:
                rule = schema["definitions"][rule["$ref"].rpartition("/")[2]]
            if key in values:
                yield f"chart {prefix}{key}"
                for choice in rule.get("enum", ()):
                    yield f"chart {prefix}{key}={choice if isinstance(choice, str) else json.dumps(choice)}"
                yield from walk(values[key], rule, f"{prefix}{key}.")

    return walk(yaml.safe_load((CHART / "values.yaml").read_text()), schema, "")
