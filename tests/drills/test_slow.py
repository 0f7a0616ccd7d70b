"""A real job on two nodes becomes slower. `make bench-slow` does this for every cause, layout and backend."""

import json
import time

from lab.servers import fetch, wait_until
from lab.slowdowns import Slowdown, SlowJob
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.sources.bundles import decode_bundle

ON = ("gloo",)


def test_a_slow_loader_is_traced_to_its_workers_line_and_profiles_need_the_token(platform, tmp_path):
    with SlowJob(tmp_path, platform, "ddp") as job:
        time.sleep(45)
        job.slow_down(Slowdown("rank", "loader", (2,), 2.5))
        wait_until(lambda: "The worker is in" in job.inspect() and job.outcome().has_size, job.inspect, 180, 10)
        outcome = job.outcome()
        assert (outcome.has_cause, outcome.has_place) == (True, True), outcome
        job.inspect("--save", tmp_path / "saved.json")
        ranks = WholeJob(decode_bundle([(tmp_path / "saved.json").read_bytes()])).ranks
        assert [round(rank.pace.recent.workers_busy) for rank in ranks.values()] == [0, 0, 1, 0]
        assert 'nccl_rank_activity_seconds_total{activity="data",rank="2"' in fetch(f"{job.daemons[1].url}/metrics")
        [public] = json.loads(fetch(f"{job.daemons[1].url}/evidence"))["jobs"]
        assert public["pace"] is None
