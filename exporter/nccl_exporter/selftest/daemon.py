"""The selftest's own daemon, on a free port of loopback, and what it exports."""

import http.client
import os
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from nccl_exporter.outputs.summary import NodeSummary
from nccl_exporter.selftest.jobs import leave_nothing_behind
from nccl_exporter.text import printable

_STARTS_WITHIN = 30.0
_FLAGS = (
    "--web.listen-address=127.0.0.1:0",
    "--no-web.evidence",
    "--processes.own-user",
    "--no-collector.kubernetes",
    "--no-collector.slurm",
    "--no-collector.infiniband",
    "--nvml.interval=1s",
    "--stall.after=6s",
    "--stall.max=6s",
)
# They tell the daemon where this node keeps things. Any other setting could change the answers.
_KEPT_SETTINGS = ("NCCL_EXPORTER_NVML_LIBRARY", "NCCL_EXPORTER_PATH_PROCFS", "NCCL_EXPORTER_PATH_SYSFS")


class Scrape:
    """The samples of one job, and those of the node."""

    def __init__(self, text: str, job: str) -> None:
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        self._samples = [sample for sample in samples if sample.labels.get("training_job", job) == job]

    def by(self, label: str, name: str, **labels: str) -> dict[str, float]:
        """The values of a metric's series that have those labels, by another label."""
        chosen = (each for each in self._samples if each.name == name and labels.items() <= each.labels.items())
        return {sample.labels.get(label, ""): sample.value for sample in chosen}

    def total(self, name: str) -> float:
        return sum(sample.value for sample in self._samples if sample.name == name)


class PrivateDaemon:
    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder, folder / "daemon.txt"
        self._port = 0

    def __enter__(self) -> Self:
        """Raises OSError if it does not start."""
        env = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT_SETTINGS or not name.startswith(("NCCL_EXPORTER_", "SLURM_"))
        }
        logs = f"--logs={self._log}"  # In place of the node's pods' logs. It finds its ranks' logs by itself.
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nccl_exporter", "serve", *_FLAGS, logs],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env | {"TMPDIR": str(self._folder)},
                start_new_session=True,
                preexec_fn=leave_nothing_behind,
            )
        try:
            self._port = self._wait_for_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        self._process.wait()

    def _wait_for_port(self) -> int:
        deadline = time.monotonic() + _STARTS_WITHIN
        while self._process.poll() is None and time.monotonic() < deadline:
            if found := re.search(r"listening on 127\.0\.0\.1:(\d+)\n", self._log.read_text(errors="replace")):
                return int(found[1])
            time.sleep(0.1)
        raise OSError(f"the daemon did not start: {printable(self._log.read_text(errors='replace')[-300:], 300)}")

    def _get(self, path: str) -> bytes:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"the daemon answered {path} with status {response.status}")
            return response.read()

    def scrape(self, job: str) -> Scrape:
        return Scrape(self._get("/metrics").decode(), job)

    def summary(self) -> NodeSummary:
        return msgspec.json.decode(self._get("/status"), type=NodeSummary)
