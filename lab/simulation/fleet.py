"""Serves a simulated job's nodes to a real Prometheus in real time, cheaply enough for thousands of nodes."""

import threading
import time
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from nccl_exporter.outputs.metrics.exposition import families


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """Prometheus hangs up when it is stopped."""


class Fleet:
    """Give `targets` to `Prometheus`. Make the job with `start=time.time() - 60`, or earlier.

    `publish` takes each node's real metrics at two moments. Until the next call, every value that rose goes on rising
    at that rate, with no further simulation.
    """

    def __init__(self, job, *, groups=True):
        self.job, self.groups = job, groups
        self._pages = pages = {}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = pages[self.path[1:]].render(time.time())
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        address = f"127.0.0.1:{self._server.server_port}"
        self.targets = [
            (address, {"__metrics_path__": f"/{node.name}", "instance": f"{node.name}:10128"}) for node in job.nodes
        ]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def catch_up(self, leave=16):
        """Bring the job to `leave` seconds before the present, in one stride."""
        if (behind := int(time.time() - leave - self.job.now)) > 0:
            self.job.run(behind, tick=behind)

    def publish(self):
        """Runs the job for 16 s, which is enough for a fault to be judged."""
        job = self.job
        job.run(12, tick=4)
        before = {node: node.snapshot for node in job.nodes}
        job.run(4, tick=4)
        pages = {}
        for node in job.nodes:
            earlier, later = (self._values(snapshot) for snapshot in (before[node], node.snapshot))
            pages[node.name] = _Page(earlier, later, 4, job.now)
        self._pages.update(pages)

    def _values(self, snapshot):
        return {
            (sample.name, tuple(sample.labels.items())): sample.value
            for family in families(snapshot, groups=self.groups)
            for sample in family.samples
        }


class _Page:
    def __init__(self, earlier, later, seconds, at):
        self._at, self._values, self._rates = at, array("d"), array("d")
        lines = []
        for (name, labels), value in later.items():
            series = name + "{" + ",".join(f'{label}="{text}"' for label, text in labels).replace("%", "%%") + "}"
            rate = (value - earlier.get((name, labels), value)) / seconds
            lines.append(f"{series} %r\n" if rate > 0 else f"{series} {value}\n")
            if rate > 0:
                self._values.append(value)
                self._rates.append(rate)
        self._template = "".join(lines).encode()

    def render(self, now):
        elapsed = now - self._at
        return self._template % tuple(
            value + rate * elapsed for value, rate in zip(self._values, self._rates, strict=True)
        )
