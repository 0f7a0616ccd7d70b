"""A real job on two nodes, a real Prometheus and Alertmanager, and the responder."""

import re
import signal
import time

import pytest

from lab.dashboards import Visit, load_dashboards
from lab.goodput import rows_of
from lab.multinode import SHORTENED, TWO_NODES, Drill, signal_all
from lab.responder import Responder
from lab.servers import fetch, free_port, wait_until

ON = ("stand-in",)


def test_a_hang_is_one_incident_that_outlives_the_job_and_a_killed_responder(platform, tmp_path):
    port = free_port()
    options = {"platform": platform, "layout": "ddp", "nodes": TWO_NODES, "forks": True}
    with Drill(tmp_path, SHORTENED, responder_url=f"http://127.0.0.1:{port}", **options) as drill:
        responder = Responder(drill.prometheus.url, tmp_path / "data", "--interval=2s", port=port)
        with responder:
            began = drill.job.inject("sleep", 2)
            responder.wait_for(bool, "the incident", timeout=120)
        with responder:
            wait_until(
                lambda: responder.scrape().value("nccl_responder_webhooks_total", result="recorded") > 1, "repeats"
            )
            time.sleep(max(began + 40 - time.time(), 0))
            for launcher in drill.launchers.values():
                signal_all(launcher.process, signal.SIGKILL)
            responder.wait_for(lambda found: found[0]["ended"], "its end")
        time.sleep(10)
        [row] = rows_of(drill.prometheus.url)
        fleet = Visit(drill.prometheus, load_dashboards()["nccl-fleet"], began - 3600, time.time())
        [shown] = fleet.panel("GPU-hours stalled")[0].series
        assert len([each for each in drill.notifications(began, "critical") if each.body["status"] == "firing"]) == 1
    with responder:
        [incident] = responder.incidents()
        report = responder.get(f"/incidents/{incident['id']}")
    assert (incident["training_job"], incident["suspect_ranks"], incident["suspect_nodes"]) == (
        "drill",
        [2],
        ["node-b"],
    )
    assert (incident["cause"], incident["idle_gpus"]) == ("stuck", 4)
    assert incident["outcome"] in ("failed", "ended")  # An exit code is seen only if nobody has reaped the rank yet.
    assert abs(incident["began"] - began) < 5
    assert "in sleep" in report
    assert row["gpu_hours"]["stalled"] == pytest.approx(float(shown["value"][1]), abs=1e-5)
    assert row["gpu_hours"]["stalled"] == pytest.approx(incident["idle_gpu_hours"], abs=4 * 6 / 3600)


def test_each_alert_of_a_pipeline_job_links_to_its_own_incident(platform, tmp_path):
    def follow_link(since, alert):
        def sent():
            alerts = (each for found in drill.notifications(since) for each in found.body["alerts"])
            return next(
                (each for each in alerts if (each["labels"]["alertname"], each["status"]) == (alert, "firing")), None
            )

        [link] = re.findall(
            r"^Report: (\S+)$", wait_until(sent, alert, 120)["annotations"]["description"], re.MULTILINE
        )
        return wait_until(lambda: fetch(link), lambda: f"the incident at {link}\n{responder.incidents()}")

    url = f"http://127.0.0.1:{(port := free_port())}"
    timings = SHORTENED._replace(settings=(*SHORTENED.settings, ("responder_url", f"{url}/")))
    options = {"platform": platform, "layout": "batched_pipeline", "nodes": TWO_NODES, "forks": True}
    with (
        Drill(tmp_path, timings, responder_url=url, **options) as drill,
        Responder(drill.prometheus.url, tmp_path / "data", "--interval=2s", port=port) as responder,
    ):
        for number, rank in enumerate((1, 2), 1):
            report = follow_link(drill.job.inject("sleep", rank), "NcclJobStalled")
            assert (f"Incident {number}<" in report, f"<h1>Rank {rank} on" in report, "in sleep" in report) == (
                True,
            ) * 3
            drill.job.release()
            responder.wait_for(lambda found: found[0]["ended"], "the recovery")
            wait_until(lambda: not drill.prometheus.alerts("NcclJobStalled"), "the page to close")
        began = drill.job.inject("crash_tidily", 3)
        wait_until(lambda: "ChildFailedError" in drill.launchers["node-b"].log, "the crash")
        for launcher in drill.launchers.values():
            signal_all(launcher.process, signal.SIGKILL)
        assert "Incident 3<" in follow_link(began, "NcclJobFailed")
