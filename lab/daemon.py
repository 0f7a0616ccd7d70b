"""The real daemon as a child process, and its metrics as data."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from lab.servers import fetch, free_port, once_ready, wait_until
from nccl_exporter.collectors import COLLECTORS

EXPORTER = str(Path(sys.executable).with_name("nccl-exporter"))
LIVE_COLLECTORS = ("logs", "processes", "probe", "stacks")


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def select(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        """The value of the one matching series, or None if there is none."""
        found = self.select(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name, **labels):
        return {s.labels[label]: s.value for s in self.select(name, **labels)}

    def states(self, job):
        found = self.select("nccl_rank_state", training_job=job)
        return {int(s.labels["rank"]): s.labels["state"] for s in found if s.value}


class Daemon:
    """Runs only the collectors asked for, so a test looks at nothing that it did not set up. None is the defaults."""

    def __init__(self, *flags, collectors=("logs",), env=None, port=None, command=(EXPORTER,), cwd=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._stderr = tempfile.NamedTemporaryFile(mode="ab")  # noqa: SIM115 - closed with the daemon
        chosen = () if collectors is None else COLLECTORS
        switches = [f"--{'' if name in collectors else 'no-'}collector.{name}" for name in chosen]
        self.process = subprocess.Popen(
            [*command, f"--web.listen-address=127.0.0.1:{self.port}", *switches, *map(str, flags)],
            stderr=self._stderr,
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )

    def __enter__(self):
        return once_ready(self, lambda: fetch(f"{self.url}/healthz"))

    def __exit__(self, *_):
        self.stop()
        self._stderr.close()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    @property
    def log(self):
        return Path(self._stderr.name).read_text()

    def incidents(self, job):
        records = [json.loads(line) for line in self.log.splitlines() if line.startswith('{"event":')]
        return [record for record in records if record["training_job"] == job]

    def scrape(self):
        return Metrics(fetch(f"{self.url}/metrics"))

    def wait_for(self, condition, what, timeout=60):
        """Scrape until `condition(metrics)` holds, and return those metrics."""

        def met():
            metrics = self.scrape()
            return metrics if condition(metrics) else None

        return wait_until(met, lambda: f"{what}\n{self.log}\n{self._series()}", timeout)

    def _series(self):
        lines = self.scrape().text.splitlines()
        return "\n".join(line for line in lines if line.startswith("nccl_") and not line.endswith(" 0.0"))
