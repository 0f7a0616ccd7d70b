"""The probe starts wherever it should."""

import json
import os
import signal
import subprocess
import sys

import pytest

from lab.daemon import EXPORTER, Daemon
from lab.servers import fetch, free_port

PROBED = (EXPORTER, "run", "--")
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "default"}


def python(code, *prefix, **env):
    done = subprocess.run([*prefix, sys.executable, "-c", code], env={**ENV, **env}, capture_output=True, text=True)
    return done.stdout, done.stderr, done.returncode


def test_run_keeps_the_pythonpath_and_sitecustomize_and_imports_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import os, sys, sitecustomize as s; print(s.MARK, 'torch' in sys.modules, len(os.listdir('/proc/self/task')), os.environ['PYTHONPATH'].split(':')[1:]); sys.exit(3)"
    assert python(code, *PROBED, *PROBED, PYTHONPATH=str(tmp_path)) == (f"theirs False 1 {[str(tmp_path)]}\n", "", 3)


def test_an_installed_copy_and_run_together_start_one_probe_and_the_kill_switch_none(tmp_path):
    subprocess.run([EXPORTER, "install-probe", tmp_path], check=True, capture_output=True)
    code = "import sys; print(sum('ImportWatcher' in repr(finder) for finder in sys.meta_path))"
    assert python(code, *PROBED, PYTHONPATH=str(tmp_path)) == ("1\n", "", 0)
    assert python(code, *PROBED, PYTHONPATH=str(tmp_path), NCCL_EXPORTER_PROBE="0") == ("0\n", "", 0)


def test_install_probe_overwrites_nobodys_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs")
    assert subprocess.run([EXPORTER, "install-probe", tmp_path], capture_output=True).returncode == 2
    assert (tmp_path / "sitecustomize.py").read_text() == "theirs"


def test_run_hands_on_signals_as_it_found_them_and_names_a_missing_command():
    ignored = ("grep", "SigIgn", "/proc/self/status")
    assert subprocess.check_output([*PROBED, *ignored]) == subprocess.check_output(ignored)
    missing = subprocess.run([*PROBED, "no-such-launcher"], capture_output=True, text=True)
    assert (missing.returncode, missing.stderr) == (
        127,
        "nccl-exporter: cannot run no-such-launcher: No such file or directory\n",
    )


@pytest.mark.parametrize(
    ("env", "timing", "complaint"),
    [
        ({}, "1", ""),
        ({"TORCH_NCCL_ENABLE_TIMING": "0"}, "1", ""),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "None", "overlapping"),
    ],
)
def test_run_switches_timing_on_or_says_why_not(env, timing, complaint):
    code = "import os; print(os.environ.get('TORCH_NCCL_ENABLE_TIMING'))"
    output, errors, status = python(code, EXPORTER, "run", "--timing", "--", **env)
    assert (output, errors.split()[-1:], status) == (f"{timing}\n", complaint.split(), 0)
    assert python(code, *PROBED)[0] == "None\n"


SPAWN = """
import sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
def rank_main(rank, port):
    if rank == 1 and sys.argv[3] == "changed":
        torch._C._distributed_c10d._dump_fr_trace = lambda *_, **__: int("x" * 2**62)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    while True:
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
if __name__ == "__main__":
    mp.start_processes(rank_main, args=(sys.argv[1],), nprocs=2, start_method=sys.argv[2])
"""


@pytest.fixture
def spawn(tmp_path):
    started = []

    def start(method, change="plain"):
        (tmp_path / "spawn.py").write_text(SPAWN)
        port = free_port()
        command = [*PROBED, sys.executable, tmp_path / "spawn.py", str(port), method, change]
        started.append(subprocess.Popen(command, env=ENV, start_new_session=True))
        return f"node-a:{port}"

    yield start
    for process in started:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.torch
def test_ranks_started_by_multiprocessing_have_the_same_numbers_despite_their_sends(spawn, method):
    job = spawn(method)
    with Daemon("--node.name=node-a", collectors=("processes", "probe")) as daemon:

        def agree(metrics):
            numbers = metrics.by("rank", "nccl_last_enqueued_seqnum", training_job=job, group="0")
            return len(numbers) == 2 and min(numbers.values()) > 20 and abs(numbers["0"] - numbers["1"]) <= 1

        metrics = daemon.wait_for(agree, "both ranks' numbers", timeout=180)
        assert metrics.states(job) == {0: "running", 1: "running"}


@pytest.mark.torch
def test_a_probe_that_switches_itself_off_says_why(spawn):
    job = spawn("fork", "changed")
    with Daemon("--node.name=node-a", collectors=("processes", "probe")) as daemon:

        def reasons(_):
            jobs = json.loads(fetch(f"{daemon.url}/status"))["jobs"]
            return any("probe: MemoryError" in str(seen["partial"]) for seen in jobs if seen["training_job"] == job)

        daemon.wait_for(reasons, "the reason", timeout=180)
        metrics = daemon.wait_for(lambda m: m.states(job).get(0) == "running", "the other rank")
        assert metrics.by("basis", "nccl_rank_info", training_job=job, rank="1").keys() == {"passive"}
        assert metrics.by("reason", "nccl_recorder_unreadable_info", training_job=job).keys() == {"probe_failed"}
