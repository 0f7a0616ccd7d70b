"""A real job on two nodes, a real Prometheus and Alertmanager, and the responder."""

import signal

from lab.multinode import SHORTENED, TWO_NODES, Drill, signal_all
from lab.responder import Responder
from lab.servers import free_port, wait_until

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
            for launcher in drill.launchers.values():
                signal_all(launcher.process, signal.SIGKILL)
            responder.wait_for(lambda found: found[0]["ended"], "its end")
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
