"""`run --daemon` with no Slurm. `make test-cluster` has it on a real one."""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from lab.daemon import EXPORTER
from lab.servers import fetch, free_port, wait_until
from nccl_exporter.collectors import COLLECTORS

JOB = """
import os, sys
try: os.wait()
except ChildProcessError: print("no child", flush=True)
sys.stdin.read()
sys.exit(7)
"""


def launch(port, prepare=None, **env):
    env |= {f"NCCL_EXPORTER_COLLECTOR_{name.upper()}": "false" for name in COLLECTORS}
    env["NCCL_EXPORTER_WEB_LISTEN_ADDRESS"] = f"127.0.0.1:{port}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [EXPORTER, "run", "--daemon", "--", sys.executable, "-c", JOB]
    return subprocess.Popen(command, env=os.environ | env, text=True, preexec_fn=prepare, **pipes)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_the_job_notices_nothing_and_the_daemon_ends_with_it():
    with launch(port := free_port()) as job:
        wait_until(lambda: fetch(f"http://127.0.0.1:{port}/evidence"), "the daemon")
        assert (job.communicate(timeout=60), job.returncode) == (("no child\n", ""), 7)
    wait_until(lambda: not is_listening(port), "the daemon to end")


def test_the_daemon_ends_when_the_job_is_killed():
    with launch(port := free_port()) as job:
        wait_until(lambda: is_listening(port) and fetch(f"http://127.0.0.1:{port}/healthz"), "the daemon")
        job.kill()
    wait_until(lambda: not is_listening(port), "the daemon to end")


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        ({}, "cannot listen on port"),
        ({"NCCL_EXPORTER_STALL_AFTER": "soon"}, "soon"),
        ({"NCCL_EXPORTER_WEB_CONFIG_FILE": "/no/web.yml"}, "/no/web.yml"),
        ({"SLURM_LOCALID": "1"}, ""),
    ],
)
def test_the_job_runs_where_no_daemon_can_or_need_start(env, warning):
    with socket.create_server(("127.0.0.1", 0)) as taken, launch(taken.getsockname()[1], **env) as job:
        out, err = job.communicate(timeout=60)
    assert (job.returncode, out, warning in err, bool(err)) == (7, "no child\n", True, bool(warning)), err


@pytest.mark.parametrize("spoil", [lambda: os.close(2), lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 2)])
def test_a_warning_that_cannot_be_written_costs_the_job_nothing(spoil):
    with socket.create_server(("127.0.0.1", 0)) as taken, launch(taken.getsockname()[1], spoil) as job:
        assert (job.communicate(timeout=60)[0], job.returncode) == ("no child\n", 7)


def test_a_job_that_would_adopt_the_daemon_gets_none():
    set_child_subreaper = 36
    with launch(free_port(), lambda: ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)) as job:
        out, err = job.communicate(timeout=60)
    assert (out, "no daemon" in err) == ("no child\n", True)


def daemon_of(job):
    """It is nobody's child, but its last argument is the job's pid."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().endswith(f"--exit-with={job.pid}\0".encode()):
                return int(path.parent.name)
    raise AssertionError("the job has no daemon")


@pytest.mark.parametrize(
    ("number", "how"), [(signal.SIGKILL, "was killed by signal 9"), (signal.SIGTERM, "exited with 0")]
)
def test_a_daemon_that_dies_says_so_once_in_the_jobs_output(number, how):
    with launch(port := free_port()) as job:
        wait_until(lambda: fetch(f"http://127.0.0.1:{port}/healthz"), "the daemon")
        os.kill(daemon_of(job), number)
        assert select.select([job.stderr], [], [], 60)[0]
        out, err = job.communicate(timeout=60)
    assert (job.returncode, out, err.count("\n"), how in err) == (7, "no child\n", 1, True), err


def test_a_frozen_daemon_does_not_keep_the_jobs_output_open():
    with launch(port := free_port()) as job:
        wait_until(lambda: fetch(f"http://127.0.0.1:{port}/healthz"), "the daemon")
        os.kill(daemon := daemon_of(job), signal.SIGSTOP)
        try:
            assert job.communicate(timeout=60) == ("no child\n", "")
        finally:
            os.kill(daemon, signal.SIGCONT)
