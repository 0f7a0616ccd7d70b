"""Serves a simulated job's nodes to a real Prometheus in real time, cheaply enough for thousands of nodes."""

import multiprocessing
import time
from array import array
from contextlib import suppress

from lab.simulation.served import response, served
from nccl_exporter.outputs.metrics.exposition import family, series


def _serve(pipe):
    """In a process of its own, so that scrapes are answered while the job is being simulated."""
    pages = {}

    async def answer(request, writer):
        writer.write(response(pages[request.path[1:]].render(time.time()), connection="keep-alive"))

    with served([answer], keep_alive=True) as [address], suppress(EOFError):
        pipe.send(address)
        while True:
            pages.update(pipe.recv())


class Fleet:
    """Publish, then give `targets` to `Prometheus`. Make the job with `start=time.time() - 60`, or earlier.

    `publish` takes each node's real metrics at two moments. Until the next call, every value that rose goes on rising
    at that rate, with no further simulation.
    """

    def __init__(self, job, *, groups=True, only=None):
        self.job, self.groups, self._only = job, groups, only

    def __enter__(self):
        self._pipe, far_end = multiprocessing.Pipe()
        self._server = multiprocessing.get_context("spawn").Process(target=_serve, args=(far_end,), daemon=True)
        self._server.start()
        address = self._pipe.recv()
        self.targets = [
            (address, {"__metrics_path__": f"/{node.name}", "instance": f"{node.name}:10128"})
            for node in self.job.nodes
        ]
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.join()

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
        self._pipe.send(pages)

    def _values(self, snapshot):
        return {
            (sample.name, tuple(sample.labels.items())): sample.value
            for metric, values in sorted(series(snapshot, groups=self.groups).items())
            for sample in family(metric, values).samples
            if self._only is None or sample.name in self._only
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
