"""A procfs of another PID namespace, where each number means another process to py-spy, NVML and pidfd_open."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.multinode import Node

# It has the name of a thread of gloo, and so looks like a rank.
SLEEPER = """
import os, sys
open("/proc/self/comm", "w").write("pt_gloo_runloop")
def {name}():
    print(os.readlink("/proc/self"), flush=True)
    sys.stdin.read()
{name}()
"""
TAKE_STACK = """
import sys, threading
from nccl_exporter.events.base import CollectorHealth
from nccl_exporter.events.ranks import StackRequest, StackTaken, process_key
from nccl_exporter.sources.base import Focus
from nccl_exporter.sources.procfs import Procfs
from nccl_exporter.sources.stacks import StackSource

root, pid, stop = sys.argv[1], int(sys.argv[2]), threading.Event()
def emit(event):
    if event != CollectorHealth("stacks", True):
        stop.set()
        print(event.stack.frames[0].function if isinstance(event, StackTaken) else event)
source = StackSource(root)
source.steer(Focus((), (), [StackRequest(process_key(pid, Procfs(root).stat(pid).start_ticks), pid, False)]))
source.run(emit, stop)
"""
WATCH_EXITS = """
import sys, threading
from nccl_exporter.events.ranks import RankGone, RankSeen
from nccl_exporter.sources.ranks import processes

stop = threading.Event()
def emit(event):
    if isinstance(event, RankGone):
        print("RankGone", flush=True)
    elif isinstance(event, RankSeen):
        print("RankSeen", event.process.pid, flush=True)
        if not sys.stdin.readline():
            stop.set()
processes.ProcessSource("/proc").run(emit, stop)
"""


class Sleeper(NamedTuple):
    pid: int  # in its namespace
    outer_pid: int
    process: subprocess.Popen


def procfs_of(node):
    init = next(word for word in node.prefix if word.startswith("--target=")).partition("=")[2]
    return f"/proc/{init}/root/proc"


def pids_only(node):
    """A command prefix that enters its PID namespace and leaves the mounts as they are."""
    return [word for word in node.prefix if word != "--mount"]


@contextmanager
def sleeper(node, name):
    command = [*node.prefix, "env", "RANK=0", "WORLD_SIZE=1", f"NCCL_EXPORTER_JOB={name}", sys.executable, "-c"]
    with subprocess.Popen([*command, SLEEPER.format(name=name)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as it:
        pid = int(it.stdout.readline())
        yield Sleeper(pid, int(Path(f"/proc/{it.pid}/task/{it.pid}/children").read_text()), it)


def take_stack(procfs, pid, prefix=()):
    command = [*prefix, sys.executable, "-c", TAKE_STACK, procfs, str(pid)]
    return subprocess.check_output(command, text=True, timeout=60).strip()


@pytest.fixture
def twins():
    """Two namespaces side by side, with a process under the same number in each."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(Node(name, 10)) for name in "ab"]
        rank, decoy = (stack.enter_context(sleeper(*each)) for each in zip(nodes, ("rank", "decoy"), strict=True))
        assert rank.pid == decoy.pid
        yield *nodes, rank, decoy


@pytest.fixture
def beside(twins, tmp_path):
    """A command prefix that runs in the decoy's namespace, and where it finds the rank's procfs."""
    ranks_node, decoys_node, *_ = twins
    keep = tmp_path / "outer"
    keep.mkdir()
    script = f'mount --rbind /proc {keep} && mount -t proc proc /proc && exec "$@"'
    return (
        *pids_only(decoys_node),
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
    ), f"{keep}{procfs_of(ranks_node)[5:]}"


def test_a_rank_in_a_nested_namespace_gets_its_own_stack(twins):
    node, _, rank, _ = twins
    assert take_stack(procfs_of(node), rank.pid) == "rank"


def test_from_inside_a_namespace_an_outer_procfs_gives_only_the_stacks_in_sight(twins, beside, tmp_path):
    *_, rank, decoy = twins
    assert take_stack(tmp_path / "outer", decoy.outer_pid, beside[0]) == "decoy"
    assert "outside the daemon's PID namespace" in take_stack(tmp_path / "outer", rank.outer_pid, beside[0])


def test_a_rank_out_of_sight_never_gets_the_stack_of_the_process_with_its_number(twins, beside):
    prefix, procfs = beside
    answer = take_stack(procfs, twins[2].pid, prefix)
    assert "up=False" in answer
    assert "outside the daemon's PID namespace" in answer


def test_py_spy_is_not_run_over_a_proc_that_is_not_the_daemons(twins):
    _, node, _, decoy = twins
    assert "/proc is of another PID namespace" in take_stack("/proc", decoy.outer_pid, pids_only(node))


def test_a_gpu_goes_to_the_rank_that_uses_it_and_not_to_its_number(twins, tmp_path):
    node, _, rank, decoy = twins
    nvml = FakeNvml(tmp_path / "nvml", gpus=3)
    for gpu, pid in enumerate((rank.outer_pid, decoy.outer_pid, rank.pid)):
        nvml.set_pids(gpu, [pid])
    with Daemon(f"--path.procfs={procfs_of(node)}", collectors=("processes", "nvml"), env=nvml.env) as daemon:
        metrics = daemon.wait_for(lambda m: any(m.by("uuid", "nccl_rank_info")), "the rank to have a GPU")
    assert metrics.by("uuid", "nccl_rank_info") == {nvml.uuid(0): 1}


def test_the_exit_of_the_process_with_its_number_is_not_a_ranks(twins):
    ranks_node, decoys_node, rank, decoy = twins
    # The daemon's /proc is the rank's, and its own namespace the decoy's.
    mounts = f"--mount={procfs_of(ranks_node).removesuffix('root/proc')}ns/mnt"
    command = [*pids_only(decoys_node), mounts, sys.executable, "-c", WATCH_EXITS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as watcher:
        assert watcher.stdout.readline() == f"RankSeen {rank.pid}\n"
        decoy.process.communicate()
        assert watcher.communicate("\n", timeout=60)[0] == f"RankSeen {rank.pid}\n"
