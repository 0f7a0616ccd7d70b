"""`make demo`: starts the daemon and a real 4-rank CPU job, and shows what the daemon finds when a rank hangs."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
EXPORTER = str(BIN / "nccl-exporter")
JOB = f"demo-{os.getpid()}"


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def get(port: int, path: str) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def job_status(port: int) -> dict[str, Any] | None:
    try:
        return next((job for job in json.loads(get(port, "/status"))["jobs"] if job["training_job"] == JOB), None)
    except OSError:
        return None


def show_metrics(port: int, *names: str) -> None:
    for line in get(port, "/metrics").splitlines():
        if line.startswith(names) and JOB in line:
            print("  " + line)


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    env = {**os.environ, "NCCL_EXPORTER_JOB": JOB, "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def watch_until_named(port: int, job: subprocess.Popen[bytes]) -> bool:
    while job.poll() is None:
        time.sleep(2)
        status = job_status(port)
        if status and status["suspect_ranks"]:
            return True
        cells = [
            f"rank {rank['rank']} {rank['state']:8} seq {rank['last_completed'].get('0', '-'):<4}"
            for rank in (status["ranks"] if status else ())
        ]
        print("  " + (" | ".join(cells) or "waiting for the ranks to start"))
    return False


def main(folder: Path) -> int:
    port, job_log, daemon_log = free_port(), folder / "job.log", folder / "daemon.log"
    address = f"--web.listen-address=127.0.0.1:{port}"
    torchrun = [str(BIN / "torchrun"), "--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch = [EXPORTER, "run", "--", *torchrun, str(Path(__file__).with_name("train.py"))]
    print(f"The daemon is at http://127.0.0.1:{port}/ while this runs, for about a minute.")
    print("\n$ nccl-exporter run -- torchrun --nproc-per-node=4 demo/train.py")
    with running([EXPORTER, address], daemon_log), running(launch, job_log) as job:
        if not watch_until_named(port, job):
            print(f"The job ended with no suspect named.\n{daemon_log.read_text()}\n{job_log.read_text()}")
            return 1
        print(f"\nThe job has logged no error yet.\n\n$ nccl-exporter inspect --nodes 127.0.0.1:{port} {JOB}")
        subprocess.run([EXPORTER, "inspect", f"--nodes=127.0.0.1:{port}", JOB], check=False)
        print("\nWhat Prometheus scrapes:")
        show_metrics(port, "nccl_halted_info", "nccl_halted_seqnum", "nccl_awaited_seqnum")
        print("\nWaiting for PyTorch's own timeout, 25 s here and 10 to 30 minutes by default...")
        job.wait()
        time.sleep(2)
        show_metrics(port, "nccl_watchdog_timeouts_total", "nccl_last_failure_timestamp_seconds")
    if blamed := re.search(r"Root Cause.*?rank +: (\d+)", job_log.read_text(), re.DOTALL):
        print(f'\ntorchrun\'s "Root Cause" names rank {blamed[1]}.')
    print("\n$ nccl-exporter analyze job.log")
    subprocess.run([EXPORTER, "analyze", job_log.name], cwd=folder, check=False)
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
