"""`make bench-drill ARGS=--sharded` does this with the shipped timings."""

import time

from lab.goodput import rows_of
from lab.multinode import SHORTENED
from lab.servers import wait_until
from lab.shards import ShardedDrill

ON = ("stand-in",)


def test_a_hang_is_named_across_shards_and_a_late_or_dead_shard_makes_no_suspect(platform, tmp_path):
    began = time.time()
    with ShardedDrill(tmp_path, SHORTENED, platform=platform, layout="ddp", forks=True) as drill:
        drill.hang_across_shards()
        sent = {labels["__name__"] for labels, _ in drill.prometheus.query('{shard="0"}')}
        assert ("nccl_rank_info" in sent, sent & {"nccl_rank_state", "nccl_last_completed_seqnum"}) == (True, set())
        [row] = wait_until(
            lambda: [row for row in rows_of(drill.prometheus.url) if row["gpu_hours"]["stalled"]], "hours"
        )
        assert sum(row["gpu_hours"].values()) * 3600 < 4 * (time.time() - began)
        drill.lag()
        drill.kill_shard()
