"""Where Prometheus has no list of targets and `instance` is the node's name, as with the chart behind Mimir."""

import yaml

from lab.daemon import Daemon
from lab.prometheus import DEPLOY, Prometheus
from lab.servers import wait_until
from nccl_exporter.cli import main


def test_inspect_reaches_a_node_through_the_evaluator(capsys):
    writes = yaml.safe_load((DEPLOY / "sharded/shard.yml").read_text())["remote_write"][:1]
    with (
        Daemon(env={"NCCL_EXPORTER_WEB_ADVERTISE_IP": "127.0.0.1"}) as daemon,
        Prometheus(rules=(), flags=["--web.enable-remote-write-receiver"]) as evaluator,
    ):
        writes[0]["url"] = f"{evaluator.url}/api/v1/write"
        # Nothing listens at this name, and it needs no look-up.
        target = f"127.0.0.1:{daemon.port}", {"instance": "127.0.0.2"}
        with Prometheus([target], rules=(), config={"remote_write": writes}):
            wait_until(lambda: evaluator.query("nccl_exporter_build_info"), "the shard's samples", 120)
            assert main(["inspect", "--prometheus", evaluator.url]) == 0, capsys.readouterr()
