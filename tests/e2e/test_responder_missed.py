"""Pages that reach the responder when the nodes no longer show what they were about."""

import time

import pytest

from lab.prometheus import Prometheus, tuned_rules
from lab.responder import Responder, delivery
from lab.servers import wait_until
from lab.simulation.real_time import in_real_time
from tests.support.inspected import running, stalled
from tests.support.responding import break_port, restart


def test_they_are_recorded_once_from_what_prometheus_remembers(tmp_path):
    start = time.time() - 35
    recovers, restarts = (stalled(name=name, start=start) for name in ("recovers", "restarts"))
    broken = stalled(break_port, name="broken", start=start - 30)
    crashes = running(name="crashes", start=start)
    jobs = recovers, restarts, broken, crashes
    rules = tuned_rules(tmp_path, speed=10, confirm_seconds=3)
    with in_real_time(jobs) as addresses, Prometheus(addresses, rules=rules) as prometheus:
        wait_until(lambda: len(prometheus.alerts("NcclJobStalled")) == 3, "the pages", 120, interval=1)
        time.sleep(12)  # Two turns of the shipped rules.
        crashes.kill(5, after=2, logged=True)
        wait_until(lambda: crashes.now > crashes.workers[5].ends + 2, "its crash")
        for job in (restarts, crashes):
            restart(job)
        for job in (recovers, broken):
            job.resume()
        ended = time.time()
        wait_until(lambda: not prometheus.alerts("NcclJobStalled"), "the pages to end", 60, interval=1)
        wait_until(lambda: prometheus.alerts("NcclJobFailed"), "the warning")

        with Responder(prometheus.url, tmp_path / "data", "--interval=1s") as responder:
            assert responder.post(delivery("recovers")) == (200, "research/recovers: recorded: incident 1\n")
            everything = delivery(*(job.name for job in jobs))
            responder.post(everything)
            responder.wait_for(lambda found: len(found) >= 4, "the crash to be recorded")
            responder.post(everything)
            found = {each["training_job"]: each for each in responder.incidents()}
            assert len(responder.incidents()) == 4
            assert "over before the nodes were asked" in responder.get("/incidents/1")
            assert responder.scrape().by("node", "nccl_responder_node_suspected_jobs") == {"broken-node-1": 1}

    assert {name: (each["outcome"], each["cause"], each["suspect_nodes"]) for name, each in found.items()} == {
        "recovers": ("recovered", "stuck", ["recovers-node-1"]),
        "restarts": ("restarted", "stuck", ["restarts-node-1"]),
        "broken": ("recovered", "hardware", ["broken-node-1"]),
        "crashes": ("restarted", "process_killed", ["crashes-node-1"]),
    }
    first = found["recovers"]
    assert (first["summary"], first["idle_gpus"]) == ("rank 5 on recovers-node-1 is stuck", 8)
    assert (first["began"], first["ended"]) == (pytest.approx(start + 20, abs=2), pytest.approx(ended, abs=8))
