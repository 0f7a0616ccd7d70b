"""`make demo`: runs a real 4-rank CPU job under the daemon and Prometheus, and asks the three questions about it."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError

from demo.prometheus import find_or_fetch
from lab.prometheus import Prometheus
from lab.servers import fetch, free_port
from nccl_exporter.goodput.phases import HEARTBEAT

BIN = Path(sys.executable).parent
JOB = f"demo-{os.getpid()}"
TIMEOUT = 55  # of the job's collectives, in seconds; the page comes before it
SCRAPE_INTERVAL = 2
PATIENCE = 180  # for any one thing, on a machine that is very busy


class NoAnswer(Exception):
    pass


class Demo(ExitStack):
    """Without a Prometheus program it still gives the first two answers."""

    def __init__(self, folder: Path, prometheus_program: Path | None) -> None:
        super().__init__()
        self._folder, self._program = folder, prometheus_program
        self._address = f"127.0.0.1:{free_port()}"
        self._prometheus: Prometheus | None = None
        self._began, self._states = time.monotonic(), ""
        (folder / "token").write_text(secrets.token_hex(16))
        self._env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(folder)}
        self._inspect = "inspect", "--nodes", self._address, "--token-file", "token", JOB

    def start(self) -> None:
        flags = "--token-file=token", "--processes.own-user", "--no-collector.kubernetes", "--no-collector.slurm"
        daemon = ["nccl-exporter", f"--web.listen-address={self._address}", *flags]
        self.enter_context(self._running(daemon, "daemon.log"))
        self._wait_for("the daemon", lambda: fetch(f"http://{self._address}/status"))
        print(f"While this runs, for about two minutes, the daemon is at http://{self._address}/")
        if self._program:
            server = Prometheus([self._address], scrape=f"{SCRAPE_INTERVAL}s", program=str(self._program))
            self._prometheus = self.enter_context(server)
            print(f"and Prometheus, with the shipped rules, is at {server.url}/")
        print("\n$ nccl-exporter run -- torchrun --nproc-per-node=4 demo/train.py")
        launcher = "torchrun", "--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        script = str(Path(__file__).with_name("train.py")), "--hang-on=hang", f"--timeout={TIMEOUT}"
        job = ["nccl-exporter", "run", "--", *launcher, *script]
        self._job = self.enter_context(self._running(job, "job.log", NCCL_EXPORTER_JOB=JOB, GLOO_SOCKET_IFNAME="lo"))

    def why_is_it_slow(self) -> None:
        self._heading("1. Why is my job slow?")
        self._wait_for("about 40 s of steps", lambda: (self._report().get("pace") or {}).get("ranks"), ranks=True)
        self._show(*self._inspect)

    def why_is_it_stuck(self) -> None:
        self._heading("2. Why is my job stuck?")
        print("One rank now hangs. The others wait for it, and log nothing.")
        (self._folder / "hang").touch()
        hung_at = time.monotonic()
        self._wait_for("a suspect", lambda: self._report().get("suspect_ranks"), ranks=True)
        self._show(*self._inspect)
        print()
        if self._prometheus:
            page = self._wait_for("the page", self._page)
            print(f"\nThe page, {time.monotonic() - hung_at:.0f} s after the hang:")
            print(textwrap.indent(f"{page['summary']}\n{page['description'].strip()}", "  "), end="\n\n")
        what = f"PyTorch's own timeout, {TIMEOUT} s here and 10 to 30 minutes by default"
        self._wait_for(what, lambda: self._job.poll() is not None)
        if blamed := re.search(r"Root Cause.*?rank +: (\d+)", self._read("job.log"), re.DOTALL):
            print(f'The job is dead, and torchrun\'s "Root Cause" names rank {blamed[1]}.')
        self._show("analyze", "job.log")

    def where_did_the_hours_go(self) -> None:
        self._heading("3. Where did the GPU-hours go?")
        if not (prometheus := self._prometheus):
            raise NoAnswer("This answer needs Prometheus 2.42 or later. Put one on the PATH, and run the demo again.")
        print("Each rank counts as one GPU.")
        scraped_at = time.time() + SCRAPE_INTERVAL
        self._wait_for("the rules' next turn", lambda: prometheus.query(f"{HEARTBEAT} > {scraped_at}"))
        since = f"{time.monotonic() - self._began:.0f}s"
        self._show("goodput", "--prometheus", prometheus.url, "--since", since, "--by", "job")

    def _heading(self, text: str) -> None:
        print(f"\n{text}\n{'=' * len(text)}")

    def _read(self, name: str) -> str:
        return (self._folder / name).read_text(errors="replace")

    def _exporter(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["nccl-exporter", *arguments], cwd=self._folder, env=self._env, check=False, **options)

    def _show(self, *arguments: str) -> None:
        print("\n$ nccl-exporter", *arguments)
        # A stalled or failed job gives 1.
        if self._exporter(*arguments).returncode > 1:
            raise NoAnswer(f"`nccl-exporter {arguments[0]}` could not tell.")

    def _report(self) -> dict[str, Any]:
        if self._job.poll() is not None:
            raise NoAnswer(f"The job ended early.\n{self._read('job.log')}")
        return json.loads(self._exporter(*self._inspect, "--format=json", capture_output=True).stdout or "{}")

    def _page(self) -> dict[str, str] | None:
        pages = (page for page in self._prometheus.alerts() if page["labels"].get("severity") == "critical")
        return next((page["annotations"] for page in pages if page["labels"]["training_job"] == JOB), None)

    def _show_ranks(self) -> None:
        jobs = json.loads(fetch(f"http://{self._address}/status"))["jobs"]
        ranks = [rank for job in jobs if job["training_job"] == JOB for rank in job["ranks"]]
        states = " | ".join(f"rank {rank['rank']} {rank['state']:8}" for rank in ranks).rstrip()
        if states and states != self._states:
            self._states = states
            print(f"  {time.monotonic() - self._began:3.0f} s: {states}")

    def _wait_for(self, what: str, condition: Callable[[], Any], *, ranks: bool = False) -> Any:
        print(f"Waiting for {what}...")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            time.sleep(3 if ranks else 0.5)
            try:
                if ranks:
                    self._show_ranks()
                if result := condition():
                    return result
            except URLError:  # a server is not listening yet
                pass
        raise NoAnswer(f"Gave up waiting for {what}. The daemon logged:\n{self._read('daemon.log')}")

    @contextmanager
    def _running(self, command: list[str], log: str, **env: str) -> Iterator[subprocess.Popen[bytes]]:
        with (self._folder / log).open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=self._folder, env=self._env | env)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        program = find_or_fetch()
    except OSError as error:
        program = None
        print(f"There is no Prometheus, so the page and the GPU-hours will be missing: {error}\n")
    try:
        with tempfile.TemporaryDirectory() as scratch, Demo(Path(scratch), program) as demo:
            demo.start()
            demo.why_is_it_slow()
            demo.why_is_it_stuck()
            demo.where_did_the_hours_go()
    except NoAnswer as reason:
        print(reason, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
