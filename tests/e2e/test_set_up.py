"""The "Set up" section of the alerts page, followed to the letter. Only its addresses are changed."""

import re
import shlex
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from lab import log_lines
from lab.daemon import Daemon
from lab.prometheus import DEPLOY, Alertmanager, Prometheus, Webhook, tuned_rules
from lab.servers import free_port, wait_until
from lab.toolchain import require
from tests.support.logs import append

SECTION = (DEPLOY.parent / "docs/alerts.md").read_text().split("\n## Set up\n")[1].split("\n## ")[0]


@contextmanager
def following(section, folder):
    (folder / "deploy").symlink_to(DEPLOY)
    for name, text in re.findall(r"^`(\w+\.yml)`.*?```yaml\n(.*?)```", section, re.DOTALL | re.MULTILINE):
        (folder / name).write_text(text)
    with ExitStack() as stack:
        for line in re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines():
            program, *flags = shlex.split(line.removesuffix("&"))
            if program == "alertmanager":
                flags.append(f"--storage.path={folder / 'silences'}")  # Debian's default is the system's folder.
            else:
                flags.append(f"--storage.tsdb.path={folder / 'series'}")
            process = stack.enter_context(subprocess.Popen([require(program), *flags], cwd=folder))
            stack.callback(process.kill)
        yield


def test_the_documented_set_up_delivers_a_page(tmp_path):
    log = append(tmp_path / "train.log", "starting\n")
    with Daemon("--logs", log) as daemon, Webhook() as pager:
        section = SECTION.replace("node-1:10128, node-2:10128", f"127.0.0.1:{daemon.port}")
        section = section.replace("http://127.0.0.1:5001", pager.url)
        for port in (9090, 9093):
            section = section.replace(f"127.0.0.1:{port}", f"127.0.0.1:{free_port()}")
        with following(section, tmp_path):
            daemon.wait_for(lambda m: m.value("nccl_exporter_log_files") == 1, "the log to be open")
            append(log, log_lines.timeout(1))
            [page] = wait_until(lambda: pager.at("/alerts"), "the page", 120)
    assert page.body["commonLabels"]["alertname"] == "NcclWatchdogTimeout"
    assert page.body["commonAnnotations"]["runbook_url"].startswith("http://localhost:3000/d/nccl-runbooks")


@pytest.mark.parametrize(("shadow_mode", "sent"), [(0, 1), (1, 0)])
def test_shadow_mode_sends_nothing_under_a_config_that_sends_everything(tmp_path, shadow_mode, sent):
    log = append(tmp_path / "train.log", "starting\n")
    rules = tuned_rules(tmp_path, speed=20, shadow_mode=shadow_mode)
    with Daemon("--logs", log) as daemon, Webhook() as pager:
        receiver = {"name": "all", "webhook_configs": [{"url": pager.url}]}
        with (
            Alertmanager({"route": {"receiver": "all", "group_wait": "0s"}, "receivers": [receiver]}) as alertmanager,
            Prometheus([f"127.0.0.1:{daemon.port}"], rules=rules, alertmanager=alertmanager) as prometheus,
        ):
            wait_until(lambda: prometheus.query("nccl_exporter_log_files == 1"), "the first scrape")
            append(log, log_lines.timeout(1))
            wait_until(lambda: prometheus.query('ALERTS{alertname="NcclWatchdogTimeout"}'), "the alert")
            time.sleep(5)
            wait_until(lambda: len(pager.received) >= sent, "the page")
            assert len(pager.received) == sent
