"""Starts a job's own daemon, and says so in the job's output if it ends before the job does.

It is a script of the standard library alone, which keeps it small. It reads the daemon's command from its input. It
holds the job's standard error, which a launcher may wait for, so it ends with the job whatever the daemon does.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress


def _is_alive(stat: int) -> bool:
    """An open file of /proc stays with its process, also when the number is given to another."""
    try:
        return os.pread(stat, 4096, 0).rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def main() -> None:
    command, task = json.load(sys.stdin), os.open(f"/proc/{os.getppid()}/stat", os.O_RDONLY)
    # Slurm sends these to every process of a job, to ask for a checkpoint.
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.fork():
        return  # The job must have no child that it did not start.
    daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while _is_alive(task) and daemon.poll() is None:
        time.sleep(0.2)
    if _is_alive(task):
        code, node = daemon.returncode, os.uname().nodename
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        with suppress(OSError):
            os.write(2, f"nccl-exporter: the daemon on {node} {how}; the job goes on unwatched there\n".encode())


if __name__ == "__main__":
    main()
