"""Bad things happen to the daemon while two healthy jobs run, one with the probe and one without.

It must keep serving or recover unaided, report no stall, and afterwards still find a real one. The hung mount
and the full disk are real, in a private mount namespace, so this needs root. The jobs run on the NCCL stand-in, with
the backend that their PyTorch has: choose the other with TORCH.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.common import arguments, progress, show
from lab import drills, hung_mount
from lab.daemon import EXPORTER, Daemon
from lab.jobs import Job
from lab.light_ranks import timeout_line
from lab.platforms import StandIn, nccl_backend
from lab.servers import fetch

# The machine's own clock is left alone: the daemon's is moved by the seconds in a file.
_STEPPED_CLOCK = """
import sys, time
from nccl_exporter.cli import main
path, real = sys.argv.pop(1), time.time
time.time = lambda: real() + float(open(path).read() or 0)
sys.exit(main())
"""
_FULL_DISK = 'mount -t tmpfs -o size=4k none "$0" && head -c 4096 /dev/zero > "$0/full" && cd "$0" && exec "$@" 2> log'


class Scene:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        platform = stack.enter_context(StandIn(folder))
        self._daemon_options = platform.daemon_options()
        self.nvml = platform.nvml_of_gpu[0]
        self.jobs = [
            stack.enter_context(
                Job(folder / f"job-{gpu}", f"--first-gpu={gpu}", ranks=2, platform=platform, probe=probe)
            )
            for gpu, probe in ((0, True), (2, False))
        ]
        for name in ("logs", "nfs", "disk"):
            (folder / name).mkdir()
        self.daemon: Daemon | None = None

    def start_daemon(self, *command: object, flags: tuple[object, ...] = ()) -> Daemon:
        if self.daemon:
            self.daemon.stop()
        self.daemon = self._stack.enter_context(
            Daemon(
                "--logs",
                self.folder / "logs",
                "--stall.max=10s",  # or the real stalls between hazards would raise the threshold
                *flags,
                command=command or (EXPORTER,),
                **self._daemon_options,
            )
        )
        for job in self.jobs:
            drills.wait_until_running(self.daemon, job)
        return self.daemon

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        self.start_daemon("unshare", "--mount", "sh", "-c", _FULL_DISK, self.folder / "disk", EXPORTER)
        yield

    @contextmanager
    def hung_mount(self) -> Iterator[None]:
        mount = self.folder / "nfs"
        self.start_daemon(sys.executable, hung_mount.__file__, mount, EXPORTER, flags=("--logs", mount / "job.log"))
        yield
        self.start_daemon()  # That mount never answers.

    @contextmanager
    def hung_driver(self) -> Iterator[None]:
        self.start_daemon()
        self.nvml.hang()
        yield
        self.nvml.hang(hung=False)

    @contextmanager
    def clock_step(self) -> Iterator[None]:
        offset = self.folder / "offset"
        offset.touch()
        self.start_daemon(sys.executable, "-c", _STEPPED_CLOCK, offset)
        offset.write_text("7200")
        threading.Timer(15, offset.write_text, ["-7200"]).start()
        yield

    @contextmanager
    def daemon_killed(self) -> Iterator[None]:
        self.start_daemon().process.kill()
        self.start_daemon()
        yield

    @contextmanager
    def daemon_frozen(self) -> Iterator[None]:
        process = self.start_daemon().process
        process.send_signal(signal.SIGSTOP)
        time.sleep(20)
        process.send_signal(signal.SIGCONT)
        yield

    @contextmanager
    def child_killed(self) -> Iterator[None]:
        self.start_daemon().wait_for(lambda metrics: metrics.select("nccl_gpu_power_watts"), "the GPUs")
        os.kill(self.nvml.client_pid, signal.SIGKILL)
        yield

    @contextmanager
    def fifty_scrapers(self) -> Iterator[None]:
        url = self.start_daemon().url
        with _meanwhile(lambda: fetch(f"{url}/metrics", timeout=10), threads=50):
            yield

    @contextmanager
    def log_flood(self) -> Iterator[None]:
        self.start_daemon()
        burst = "".join(timeout_line(rank % 64, rank) for rank in range(4000))
        with (
            (self.folder / "logs/flood.log").open("w") as log,
            _meanwhile(lambda: (log.write(burst), time.sleep(0.05))),
        ):
            yield
        (self.folder / "logs/flood.log").unlink()


HAZARDS = (
    Scene.full_disk,
    Scene.hung_mount,
    Scene.hung_driver,
    Scene.clock_step,
    Scene.daemon_killed,
    Scene.daemon_frozen,
    Scene.child_killed,
    Scene.fifty_scrapers,
    Scene.log_flood,
)


@contextmanager
def _meanwhile(action: Callable[[], object], threads: int = 1) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            action()

    with ThreadPoolExecutor(threads) as pool:
        runs = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            done.set()
    for run in runs:
        run.result()


def watch(scene: Scene, seconds: int) -> list[object]:
    slowest, stalls = 0.0, 0
    down: set[str] = set()
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        metrics = scene.daemon.scrape()
        slowest = max(slowest, time.monotonic() - started)
        stalls += any(set(metrics.states(job.name).values()) - {"running", "unknown"} for job in scene.jobs)
        down |= {name for name, up in metrics.by("collector", "nccl_exporter_collector_up").items() if not up}
        time.sleep(0.5)
    return [f"{slowest:.2f}", ", ".join(sorted(down)), stalls]


def finds_a_real_stall(scene: Scene) -> bool:
    scene.daemon.wait_for(lambda m: all(m.by("collector", "nccl_exporter_collector_up").values()), "recovery", 180)
    job = scene.jobs[0]
    outcome = drills.observe(scene.daemon, job, "sleep", 1, job.inject("sleep", 1), patience=90)
    job.release()
    return outcome.suspects == {1}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=25, help="under each hazard")
    options = parser.parse_args()
    if reason := StandIn.why_unavailable():
        sys.exit(reason)
    rows = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scene = Scene(Path(folder), stack)
        for hazard in progress(random.Random(options.seed).sample(HAZARDS, len(HAZARDS)), "hazards"):
            with hazard(scene):
                row = watch(scene, options.seconds)
            rows.append([hazard.__name__.replace("_", " "), *row, "yes" if finds_a_real_stall(scene) else "NO"])
    columns = ("hazard", "slowest scrape s", "collectors down meanwhile", "false stalls", "then finds a real one")
    show(f"Hazards, on {nccl_backend()}", columns, sorted(rows))


if __name__ == "__main__":
    main()
