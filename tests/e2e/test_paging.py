"""From the daemon to a notification, through a real Prometheus and a real Alertmanager."""

import time

import pytest

from lab.daemon import Daemon
from lab.multinode import SHORTENED, Drill
from lab.prometheus import Alertmanager, Prometheus, Webhook, example_config, tuned_rules
from lab.servers import wait_until
from tests.support.logs import append

SPEED = 20


def timeouts(*ranks):
    return "".join(
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600052 milliseconds before timing out.\n"
        for rank in ranks
    )


@pytest.mark.parametrize("program", ["prometheus", "prometheus-2.42"])
def test_timeouts_in_a_watched_log_give_exactly_one_notification(tmp_path, program):
    log = append(tmp_path / "train.log", "starting\n")
    rules = tuned_rules(tmp_path, speed=SPEED)
    with (
        Daemon("--logs", log) as daemon,
        Webhook() as webhook,
        Alertmanager(example_config(webhook, SPEED)) as alertmanager,
        Prometheus([f"127.0.0.1:{daemon.port}"], rules=rules, alertmanager=alertmanager, program=program) as prometheus,
    ):
        wait_until(lambda: prometheus.query("nccl_exporter_log_files == 1"), "the first scrape")
        assert prometheus.alerts() == []
        append(log, timeouts(1, 2))
        wait_until(lambda: webhook.at("/webhook"), "the notification")
        append(log, timeouts(1, 3))
        wait_until(lambda: prometheus.query("sum(nccl_watchdog_timeouts_total) == 3"), "the later timeout")
        time.sleep(120 / SPEED)  # Time for a second notification, even of a warning.
        assert prometheus.rule_errors() == {}
        [notification] = webhook.at("/webhook")
    assert notification.body["status"] == "firing"
    assert notification.body["commonLabels"] == {
        "alertname": "NcclWatchdogTimeout",
        "severity": "critical",
        "training_job": str(log),
    }
    assert "Cause in the logs: collective_timeout." in notification.body["commonAnnotations"]["description"]


@pytest.mark.torch
def test_three_nodes_page_once_for_each_incident_and_never_otherwise(tmp_path):
    """The scenes make their own assertions. `make bench-drill` runs them with the shipped timings."""
    with Drill(tmp_path, SHORTENED) as drill:
        for scene in drill.scenes().values():
            scene()
        pages = [each.body for each in drill.notifications(0, "critical") if each.body["status"] == "firing"]
    assert [page["commonLabels"]["fault"] for page in pages] == ["job", "job", "infrastructure"]
