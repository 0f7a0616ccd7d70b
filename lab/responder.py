"""The real responder as a child process, and what Alertmanager would send it."""

import json
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from lab.daemon import EXPORTER, Metrics
from lab.servers import fetch, free_port, once_ready, wait_until


def delivery(*jobs, namespace="research", alertname="NcclJobStalled", status="firing"):
    labels = ({"alertname": alertname, "training_namespace": namespace, "training_job": job} for job in jobs)
    alerts = [{"status": status, "labels": each, "annotations": {"suspect_ranks": "0"}} for each in labels]
    return json.dumps({"version": "4", "status": status, "receiver": "responder", "alerts": alerts}).encode()


def with_responder(config, url, group_interval="15s", token=None, **route):
    """An Alertmanager config, with the route that docs/responder.md gives."""
    matchers = ['alertname =~ "NcclJobStalled|NcclWatchdogTimeout|NcclJobFailed"']
    route |= {"matchers": matchers, "receiver": "responder", "group_wait": "0s", "group_interval": group_interval}
    config["route"]["routes"].insert(0, route | {"continue": True})
    webhook = {"url": f"{url}/webhook"} | ({"http_config": {"authorization": {"credentials": token}}} if token else {})
    config["receivers"].append({"name": "responder", "webhook_configs": [webhook]})
    return config


class Client:
    def __init__(self, url, token=None):
        self.url, self.token = url, token
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path):
        return fetch(urllib.request.Request(self.url + path, headers=self._headers), timeout=60)

    def post(self, body):
        """The status and the text."""
        try:
            return 200, fetch(urllib.request.Request(f"{self.url}/webhook", body, self._headers), timeout=120)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def incidents(self, query=""):
        return json.loads(self.get(f"/api/incidents?{query}"))["incidents"]

    def scrape(self):
        return Metrics(self.get("/metrics"))


class Responder(Client):
    """It can be entered again after it was left or killed, on the same port and folder."""

    def __init__(self, prometheus, folder, *flags, port=None, env=None, command=(EXPORTER,)):
        self.port, self.folder, self._env = port or free_port(), folder, os.environ | (env or {})
        super().__init__(f"http://127.0.0.1:{self.port}")
        own = f"--prometheus={prometheus}", f"--storage.path={folder}", f"--web.listen-address=127.0.0.1:{self.port}"
        self.command = [*command, "respond", *own, *map(str, flags)]
        self._stderr = tempfile.NamedTemporaryFile(mode="ab")  # noqa: SIM115 - it lasts through restarts

    def __enter__(self):
        started = self.log.count(" responds on ")
        self.process = subprocess.Popen(self.command, stderr=self._stderr, env=self._env)
        return once_ready(self, lambda: self.log.count(" responds on ") > started)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return Path(self._stderr.name).read_text()

    def wait_for(self, condition, what, timeout=60):
        """Until `condition(incidents)` holds. Gives those incidents."""

        def met():
            return found if condition(found := self.incidents()) else None

        return wait_until(met, lambda: f"{what}\n{self.log}\n{self.incidents()[:5]}", timeout)
