"""docs/getting-started.md on a real Slurm. `-s` shows each step with its time."""

import shlex

import pytest

from lab.prometheus import Webhook
from lab.servers import fetch, wait_until
from lab.toolchain import require
from tests.cluster import guide
from tests.cluster.images import WHEELS, run
from tests.cluster.slurm import as_the_unit, start_slurm

pytestmark = pytest.mark.cluster

AS_A_USER = "setpriv", "--reuid=trainer", "--regid=trainer", "--clear-groups", "env", "HOME=/home/trainer"
MACHINE = f"""
export PATH=/usr/local/bin:/usr/bin:/usr/sbin PIP_NO_INDEX=1 PIP_FIND_LINKS={WHEELS}
cd /mnt/job/checkout
python3 -m venv --without-pip /opt/train
echo /mnt/packages >/opt/train/lib/python3.11/site-packages/torch.pth
{guide.function("sudo", "env")}
{guide.function("srun", *AS_A_USER, "srun")}
"""


def test_from_nothing_to_a_first_page(tmp_path):
    own_values, install, selftest, shadow, hang, go_live, end = guide.blocks("getting-started.md", "Slurm")
    scraping, routing = guide.blocks("alerts.md", "Set up", "yaml")
    [start_monitoring] = guide.blocks("alerts.md", "Set up")
    programs = ":".join(str(require(name).parent) for name in ("prometheus", "alertmanager"))

    with (
        start_slurm(tmp_path, installed=False) as node,
        Webhook() as pager,
        guide.shell(tmp_path, node.inside()) as sh,
    ):
        checkout = guide.copy_checkout(node.path("/mnt/job/checkout"))
        sh.run(f"{MACHINE}PATH=$PATH:{programs}\n{own_values}")
        installer, doctor = install.splitlines()
        sh.run(installer)
        # No systemd runs here.
        unit = as_the_unit(node)[len(node.inside()) :]
        sh.run(f"{shlex.join(unit)} &>/run/daemon.log &")
        wait_until(lambda: fetch("http://127.0.0.1:10128/healthz"), "the daemon")
        assert "answers at" in sh.run(doctor)
        assert "sleeping_rank" in sh.run(selftest)

        sh.run(shadow)
        (checkout / "prometheus.yml").write_text(scraping.replace("node-1:10128, node-2:10128", "node1:10128"))
        (checkout / "alertmanager.yml").write_text(routing.replace("http://127.0.0.1:5001", pager.url))
        sh.run(f"{{\n{start_monitoring}}} &>/run/monitoring.log")
        sh.run(hang)
        guide.await_the_shadow_page("http://127.0.0.1:9090")
        assert guide.pages(pager) == []
        sh.run(go_live)
        guide.await_the_true_page(pager)
        sh.run(end)
        wait_until(lambda: not run(*node.inside("squeue", "--noheader")), "the job to end")
