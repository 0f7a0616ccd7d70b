"""A real Prometheus, a real Alertmanager and a webhook receiver, all on loopback."""

import json
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import yaml

from lab.servers import fetch, free_port, once_ready
from lab.toolchain import require

DEPLOY = Path(__file__).resolve().parents[1] / "deploy"


def rule_files():
    return sorted((DEPLOY / "prometheus").glob("*.rules.yml"))


class _Server:
    def __init__(self, program, config, address=None):
        self._program = require(program)
        self._config = config
        self.address = address or f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"

    def _flags(self):
        raise NotImplementedError

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        (self.folder / "config.yml").write_text(yaml.safe_dump(self._config))
        common = [f"--config.file={self.folder / 'config.yml'}", f"--web.listen-address={self.address}"]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen([self._program, *common, *self._flags()], stdout=log, stderr=log)
        return once_ready(self, lambda: fetch(f"{self.url}/-/ready"))

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._scratch.cleanup()

    @property
    def log(self):
        return (self.folder / "log").read_text()


class Prometheus(_Server):
    """Scrapes `targets`, each `"host:port"` or `("host:port", {labels})`, as the job `nccl-exporter`.

    `rules` defaults to the shipped files. `storage` is a folder of blocks to serve, and `config` replaces
    top-level sections.
    """

    def __init__(
        self,
        targets=(),
        *,
        rules=None,
        alertmanager=None,
        scrape="1s",
        evaluation="1s",
        program="prometheus",
        storage=None,
        config=None,
        flags=(),
        address=None,
    ):
        labelled = [(target, {}) if isinstance(target, str) else target for target in targets]
        statics = [{"targets": [address], "labels": labels} for address, labels in labelled]
        settings = {
            "global": {"scrape_interval": scrape, "evaluation_interval": evaluation},
            "rule_files": [str(path) for path in (rule_files() if rules is None else rules)],
            "scrape_configs": [{"job_name": "nccl-exporter", "static_configs": statics}],
        }
        if alertmanager:
            settings["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]}
        super().__init__(program, settings | (config or {}), address)
        self._storage = storage
        self._extra_flags = flags

    def _flags(self):
        storage = self._storage or self.folder / "data"
        return [f"--storage.tsdb.path={storage}", f"--web.external-url={self.url}", *self._extra_flags]

    def api(self, path, **parameters):
        """The `data` of an answer. A query that Prometheus rejects raises with its message."""
        query = urllib.parse.urlencode({key: value for key, value in parameters.items() if value is not None})
        try:
            return json.loads(fetch(f"{self.url}/api/v1/{path}?{query}", timeout=120))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path} {parameters}: {error.read().decode()}") from None

    def query(self, expression, at=None):
        """[(labels, value), ...]"""
        result = self.api("query", query=expression, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def query_range(self, expression, start, end, step):
        """[(labels, [(time, value), ...]), ...]"""
        result = self.api("query_range", query=expression, start=start, end=end, step=step)["result"]
        return [(series["metric"], [(at, float(value)) for at, value in series["values"]]) for series in result]

    def alerts(self, name=None):
        """The firing alerts, each with its `labels` and `annotations`."""
        firing = [alert for alert in self.api("alerts")["alerts"] if alert["state"] == "firing"]
        return [alert for alert in firing if name in (None, alert["labels"]["alertname"])]

    def rule_errors(self):
        rules = [rule for group in self.api("rules")["groups"] for rule in group["rules"]]
        return {rule["name"]: rule["lastError"] for rule in rules if rule.get("lastError")}


class Alertmanager(_Server):
    def __init__(self, config, address=None):
        super().__init__("alertmanager", config, address)

    def _flags(self):
        return [f"--storage.path={self.folder / 'data'}", "--cluster.listen-address="]


class Notification(NamedTuple):
    at: float
    path: str
    body: dict


class Webhook:
    """Keeps every JSON body posted to it, in `received`."""

    def __init__(self):
        self.received = received = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                received.append(Notification(time.time(), self.path, body))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def at(self, path):
        return [notification for notification in self.received if notification.path == path]


def tuned_rules(folder, *, speed=1, **settings):
    """Write a copy of the shipped rules with other settings, and with every duration `speed` times shorter."""
    for path in rule_files():
        document = yaml.safe_load(path.read_text())
        for group in document["groups"]:
            for part in (group, *group["rules"]):
                for key in part.keys() & {"interval", "for", "keep_firing_for"}:
                    part[key] = faster(part[key], speed)
                name = part.get("record", "").removeprefix("nccl_setting:")
                if name in settings and "labels" in part:
                    part["labels"]["url"] = settings.pop(name)
                elif name in settings:
                    part["expr"] = f"vector({settings.pop(name)})"
        (folder / path.name).write_text(yaml.safe_dump(document))
    assert not settings, f"no such settings: {settings}"
    return [folder / path.name for path in rule_files()]


def faster(duration, speed):
    return f"{round(int(duration[:-1]) * {'s': 1000, 'm': 60_000, 'h': 3_600_000, 'd': 86_400_000}[duration[-1]] / speed)}ms"


def example_config(webhook, speed=1):
    """The shipped Alertmanager config, with Slack, PagerDuty and the webhook all replaced by `webhook`.

    They post to /slack, /pagerduty and /webhook.
    """
    config = yaml.safe_load((DEPLOY / "alertmanager/alertmanager.yml").read_text())
    config = json.loads(json.dumps(config))  # so that no part is shared through a YAML anchor
    config["global"] = {"pagerduty_url": f"{webhook.url}/pagerduty"}
    config["templates"] = [str(DEPLOY / "alertmanager" / name) for name in config["templates"]]
    for receiver in config["receivers"]:
        for integration in receiver.get("webhook_configs", ()):
            integration["url"] = f"{webhook.url}/webhook"
        for integration in receiver.get("slack_configs", ()):
            integration["channel"], integration["api_url"] = (
                Path(integration.pop("api_url_file")).name,
                f"{webhook.url}/slack",
            )
        for integration in receiver.get("pagerduty_configs", ()):
            integration["routing_key"] = Path(integration.pop("routing_key_file")).name
    for route in (config["route"], *config["route"]["routes"]):
        for key in route.keys() & {"group_wait", "group_interval"}:
            route[key] = faster(route[key], speed)
    return config
